import com.alibaba.fastjson2.JSON;
import com.alibaba.fastjson2.JSONObject;
import com.alibaba.fastjson2.JSONWriter;
import com.dynatrace.hash4j.hashing.Hasher64;
import com.dynatrace.hash4j.hashing.Hashing;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;

/**
 * The job of job.py for one partition, with binary state, for any framework on the JVM. It also takes Segment's
 * calls, and tallies by segment.
 *
 * <p>An event costs one read of the store and at most one write. A call that matches no rule costs neither.
 */
final class Job {
    /** What a framework does for the record at hand, whose key is its unit. */
    interface Host {
        /** Null for a unit that was never stored. */
        byte[] loadUnit();

        void storeUnit(byte[] unit);

        void publishDecision(byte[] json);

        void publishTotals(byte[] json);
    }

    enum Input {
        EXPOSURES, OUTCOMES, CALLS;

        static Input of(String topic) {
            return topic.endsWith(".exposures") ? EXPOSURES : topic.endsWith(".outcomes") ? OUTCOMES : CALLS;
        }
    }

    public static final class Attributes {
        public String country, platform;
    }

    public static final class Event {
        public String experiment, unit, metric, id;
        public Attributes attributes;
        public double value = 1;
        public long ts;
    }

    public static final class Decision {
        public String id, experiment, unit, arm, reason;
        public double propensity;
        public long epoch, ts;
    }

    /** A cell of the totals: units, purchases, revenue and revenue squared. */
    private static final int CELL = 4;
    /** A stored unit starts with its cell (-1 until exposed), ts and arrival. Its outcomes follow. */
    private static final int TS_AT = 4, ARRIVAL_AT = 12, OUTCOMES_AT = 20;
    /** A stored outcome is a hash of its metric and id, whether it is revenue, its value, ts and arrival. */
    private static final int OUTCOME_BYTES = 33;
    private static final byte[] UNEXPOSED = ByteBuffer.allocate(OUTCOMES_AT).putInt(-1).array();
    private static final Hasher64 XXH3 = Hashing.xxh3_64();

    private final Host host;
    private final int partition;
    private final Map<String, Integer> experiments, countries, platforms;
    private final List<String> arms;
    private final int segments;
    private final long windowMs, graceMs, bucketMs;
    private final double revenueCap;
    private final double[] totals;
    private final TreeMap<Long, double[]> openBuckets = new TreeMap<>();
    private long exposuresReadTo, outcomesReadTo, firstOpenBucket;

    Job(JSONObject settings, int partition, Host host) {
        this.host = host;
        this.partition = partition;
        experiments = numbered(settings.getList("experiments", String.class));
        countries = numbered(settings.getList("countries", String.class));
        platforms = numbered(settings.getList("platforms", String.class));
        segments = (countries.size() + 1) * (platforms.size() + 1);
        arms = settings.getList("arms", String.class);
        windowMs = settings.getLongValue("window_ms");
        graceMs = settings.getLongValue("grace_ms");
        bucketMs = Math.min(windowMs / 8, 3_600_000);
        revenueCap = settings.getDoubleValue("revenue_cap");
        totals = new double[CELL * experiments.size() * segments * arms.size()];
    }

    private static Map<String, Integer> numbered(List<String> names) {
        Map<String, Integer> numbers = new HashMap<>();
        names.forEach(name -> numbers.put(name, numbers.size()));
        return numbers;
    }

    void process(Input input, byte[] key, byte[] value, long offset, long arrival) {
        if (input != Input.OUTCOMES) exposuresReadTo = arrival;
        if (input != Input.EXPOSURES) outcomesReadTo = arrival;
        switch (input) {
            case EXPOSURES -> expose(input, key, JSON.parseObject(value, Event.class), offset, arrival);
            case OUTCOMES -> observe(JSON.parseObject(value, Event.class), arrival);
            case CALLS -> map(key, SegmentCall.parseIfMatching(value), offset, arrival);
        }
        long watermark = Math.min(exposuresReadTo, outcomesReadTo) / bucketMs;
        if (watermark > firstOpenBucket) closeBefore(watermark);
    }

    private void map(byte[] key, SegmentCall call, long offset, long arrival) {
        if (call == null) return;
        if (call.isExposure()) {
            expose(Input.CALLS, key, call.exposure(), offset, arrival);
        } else {
            byte[] before = loadUnit();
            replace(before, with(with(before, call.purchase(), arrival), call.revenue(), arrival));
        }
    }

    private byte[] loadUnit() {
        byte[] stored = host.loadUnit();
        return stored == null ? UNEXPOSED : stored;
    }

    private void expose(Input input, byte[] key, Event event, long offset, long arrival) {
        byte[] unit = loadUnit();
        int cell = ByteBuffer.wrap(unit).getInt();
        Decision decision = new Decision();
        decision.reason = cell < 0 ? "new" : "sticky";
        if (cell < 0) {
            long draw = XXH3.hashBytesToLong(key) * (2L * event.experiment.hashCode() + 1) >>> 32;
            int row = experiments.get(event.experiment) * segments + segmentOf(event.attributes);
            cell = row * arms.size() + (int) (draw * arms.size() >>> 32);
            replace(unit, ByteBuffer.wrap(unit.clone()).putInt(cell).putLong(event.ts).putLong(arrival).array());
        }
        decision.id = input.ordinal() + "-" + partition + "-" + offset;
        decision.experiment = event.experiment;
        decision.unit = event.unit;
        decision.arm = arms.get(cell % arms.size());
        decision.propensity = 1.0 / arms.size();
        decision.ts = event.ts;
        host.publishDecision(JSON.toJSONBytes(decision, JSONWriter.Feature.OptimizedForAscii));
    }

    /** Each attribute's undeclared values come after its declared ones, as one. */
    private int segmentOf(Attributes attributes) {
        if (attributes == null) return segments - 1;
        int country = countries.getOrDefault(attributes.country, countries.size());
        return country * (platforms.size() + 1) + platforms.getOrDefault(attributes.platform, platforms.size());
    }

    private void observe(Event outcome, long arrival) {
        byte[] before = loadUnit();
        replace(before, with(before, outcome, arrival));
    }

    /** The unit with this outcome; or the same array, if it is a repeat or of no metric. */
    private static byte[] with(byte[] unit, Event outcome, long arrival) {
        boolean isRevenue = outcome.metric.equals("revenue");
        if (!isRevenue && !outcome.metric.equals("purchase")) return unit;
        long id = XXH3.hashBytesToLong(outcome.id.getBytes(StandardCharsets.UTF_8)) + (isRevenue ? 1 : 0);
        ByteBuffer after = ByteBuffer.wrap(Arrays.copyOf(unit, unit.length + OUTCOME_BYTES));
        for (int at = OUTCOMES_AT; at < unit.length; at += OUTCOME_BYTES) {
            if (after.getLong(at) == id) return unit;
        }
        after.position(unit.length).putLong(id).put((byte) (isRevenue ? 1 : 0));
        return after.putDouble(outcome.value).putLong(outcome.ts).putLong(arrival).array();
    }

    private void replace(byte[] before, byte[] after) {
        if (after == before) return;
        host.storeUnit(after);
        tally(before, -1);
        tally(after, 1);
    }

    /** Adds a unit's result to the bucket of its deadline, or takes it out. */
    void tally(byte[] bytes, int sign) {
        ByteBuffer unit = ByteBuffer.wrap(bytes);
        int cell = unit.getInt();
        long exposed = unit.getLong(TS_AT), arrived = unit.getLong(ARRIVAL_AT);
        long deadline = arrived + windowMs + graceMs;
        if (cell < 0 || deadline / bucketMs < firstOpenBucket) return;
        double purchased = 0, revenue = 0;
        for (unit.position(OUTCOMES_AT); unit.hasRemaining(); ) {
            boolean isRevenue = unit.position(unit.position() + Long.BYTES).get() == 1;
            double value = unit.getDouble();
            long ts = unit.getLong(), arrival = unit.getLong();
            if (arrival < arrived - graceMs || arrival >= deadline) continue;
            if (ts < exposed || ts >= exposed + windowMs) continue;
            if (isRevenue) revenue += value;
            else if (value > 0) purchased = 1;
        }
        revenue = Math.min(Math.max(revenue, 0), revenueCap);
        double[] bucket = openBuckets.computeIfAbsent(deadline / bucketMs, key -> new double[totals.length]);
        bucket[CELL * cell] += sign;
        bucket[CELL * cell + 1] += sign * purchased;
        bucket[CELL * cell + 2] += sign * revenue;
        bucket[CELL * cell + 3] += sign * revenue * revenue;
    }

    private void closeBefore(long watermark) {
        firstOpenBucket = watermark;
        Map<Long, double[]> due = openBuckets.headMap(watermark);
        if (due.isEmpty()) return;
        add(due.values(), totals);
        due.clear();
        publish(totals);
    }

    /** Totals with the open windows included, for windows so long that nobody would wait for them. */
    void publishSoFar() {
        publish(add(openBuckets.values(), totals.clone()));
    }

    private static double[] add(Collection<double[]> buckets, double[] sums) {
        for (double[] bucket : buckets) Arrays.setAll(sums, index -> sums[index] + bucket[index]);
        return sums;
    }

    private void publish(double[] sums) {
        host.publishTotals(JSON.toJSONBytes(Map.of("partition", partition, "totals", sums)));
    }

    /** Without the open buckets, a host must {@link #tally} every stored unit after it restores. */
    byte[] save(boolean withOpenBuckets) {
        Map<Long, double[]> open = withOpenBuckets ? openBuckets : Map.of();
        ByteBuffer saved = ByteBuffer.allocate((1 + open.size()) * (Long.BYTES + Double.BYTES * totals.length));
        write(saved, firstOpenBucket, totals);
        open.forEach((bucket, sums) -> write(saved, bucket, sums));
        return saved.array();
    }

    void restore(byte[] bytes) {
        ByteBuffer saved = ByteBuffer.wrap(bytes);
        firstOpenBucket = read(saved, totals);
        while (saved.hasRemaining()) {
            double[] sums = new double[totals.length];
            openBuckets.put(read(saved, sums), sums);
        }
    }

    private static void write(ByteBuffer saved, long bucket, double[] sums) {
        saved.putLong(bucket);
        for (double sum : sums) saved.putDouble(sum);
    }

    private static long read(ByteBuffer saved, double[] sums) {
        long bucket = saved.getLong();
        Arrays.setAll(sums, index -> saved.getDouble());
        return bucket;
    }
}
