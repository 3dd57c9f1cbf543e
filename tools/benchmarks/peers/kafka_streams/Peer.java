import com.alibaba.fastjson2.JSON;
import com.alibaba.fastjson2.JSONObject;
import com.alibaba.fastjson2.JSONWriter;
import com.dynatrace.hash4j.hashing.Hasher64;
import com.dynatrace.hash4j.hashing.Hashing;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.TreeMap;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.processor.api.RecordMetadata;
import org.apache.kafka.streams.state.KeyValueBytesStoreSupplier;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.RocksDBConfigSetter;
import org.apache.kafka.streams.state.Stores;
import org.rocksdb.CompressionType;
import org.rocksdb.Options;

/**
 * The job of job.py in Kafka Streams, on the Processor API with binary state and a changelog.
 *
 * <p>An event costs one read of the store and at most one write. The open buckets stay on the heap, since
 * a restarted task can work them out from the stored units.
 */
public final class Peer implements Processor<byte[], byte[], byte[], byte[]> {
    private static final long BUCKET_MS = 500;
    /** A cell of the totals: closed units, purchases, revenue and revenue squared. */
    private static final int CELL = 4;
    /** A stored unit starts with its cell (-1 until exposed), ts and arrival. Its outcomes follow. */
    private static final int TS_AT = 4, ARRIVAL_AT = 12, OUTCOMES_AT = 20;
    /** A stored outcome is a hash of its metric and id, whether it is revenue, its value, ts and arrival. */
    private static final int OUTCOME_BYTES = 33;
    private static final byte[] UNEXPOSED = ByteBuffer.allocate(OUTCOMES_AT).putInt(-1).array();
    private static final byte[] CLOSED_KEY = {0};
    private static final Hasher64 XXH3 = Hashing.xxh3_64();

    public static final class Event {
        public String experiment, unit, metric, id;
        public double value = 1;
        public long ts;
    }

    public static final class Decision {
        public String id, experiment, unit, arm, reason;
        public double propensity;
        public long epoch, ts;
    }

    private final Map<String, Integer> experiments = new HashMap<>();
    private final List<String> arms;
    private final String exposuresTopic;
    private final long windowMs, graceMs;
    private final double revenueCap;
    private final double[] totals;
    private final TreeMap<Long, double[]> openBuckets = new TreeMap<>();
    private ProcessorContext<byte[], byte[]> context;
    private KeyValueStore<byte[], byte[]> store;
    private long exposuresReadTo, outcomesReadTo, firstOpenBucket;

    Peer(JSONObject settings) {
        settings.getList("experiments", String.class).forEach(name -> experiments.put(name, experiments.size()));
        arms = settings.getList("arms", String.class);
        exposuresTopic = settings.getString("prefix") + ".exposures";
        windowMs = settings.getLongValue("window_ms");
        graceMs = settings.getLongValue("grace_ms");
        revenueCap = settings.getDoubleValue("revenue_cap");
        totals = new double[CELL * experiments.size() * arms.size()];
    }

    @Override
    public void init(ProcessorContext<byte[], byte[]> context) {
        this.context = context;
        store = context.getStateStore("state");
        byte[] closed = store.get(CLOSED_KEY);
        if (closed != null) {
            ByteBuffer saved = ByteBuffer.wrap(closed);
            firstOpenBucket = saved.getLong();
            saved.asDoubleBuffer().get(totals);
        }
        try (var units = store.all()) {
            units.forEachRemaining(unit -> {
                if (!Arrays.equals(unit.key, CLOSED_KEY)) tally(unit.value, 1);
            });
        }
    }

    @Override
    public void process(Record<byte[], byte[]> record) {
        RecordMetadata source = context.recordMetadata().orElseThrow();
        Event event = JSON.parseObject(record.value(), Event.class);
        byte[] stored = store.get(record.key());
        byte[] unit = stored == null ? UNEXPOSED : stored;
        if (source.topic().equals(exposuresTopic)) {
            exposuresReadTo = record.timestamp();
            expose(record, source, event, unit);
        } else {
            outcomesReadTo = record.timestamp();
            observe(record, event, unit);
        }
        long watermark = Math.min(exposuresReadTo, outcomesReadTo) / BUCKET_MS;
        if (watermark > firstOpenBucket) closeBefore(watermark, record, source.partition());
    }

    private void expose(Record<byte[], byte[]> record, RecordMetadata source, Event event, byte[] unit) {
        int cell = ByteBuffer.wrap(unit).getInt();
        Decision decision = new Decision();
        decision.reason = cell < 0 ? "new" : "sticky";
        if (cell < 0) {
            long draw = XXH3.hashBytesToLong(record.key()) * (2L * event.experiment.hashCode() + 1) >>> 32;
            cell = experiments.get(event.experiment) * arms.size() + (int) (draw * arms.size() >>> 32);
            unit = ByteBuffer.wrap(unit.clone()).putInt(cell).putLong(event.ts).putLong(record.timestamp()).array();
            store.put(record.key(), unit);
            tally(unit, 1);
        }
        decision.id = source.partition() + "-" + source.offset();
        decision.experiment = event.experiment;
        decision.unit = event.unit;
        decision.arm = arms.get(cell % arms.size());
        decision.propensity = 1.0 / arms.size();
        decision.ts = event.ts;
        context.forward(record.withValue(JSON.toJSONBytes(decision, JSONWriter.Feature.OptimizedForAscii)), "decisions");
    }

    private void observe(Record<byte[], byte[]> record, Event event, byte[] before) {
        boolean isRevenue = event.metric.equals("revenue");
        if (!isRevenue && !event.metric.equals("purchase")) return;
        long id = XXH3.hashBytesToLong(event.id.getBytes(StandardCharsets.UTF_8)) + (isRevenue ? 1 : 0);
        ByteBuffer after = ByteBuffer.wrap(Arrays.copyOf(before, before.length + OUTCOME_BYTES));
        for (int at = OUTCOMES_AT; at < before.length; at += OUTCOME_BYTES) {
            if (after.getLong(at) == id) return;
        }
        after.position(before.length).putLong(id).put((byte) (isRevenue ? 1 : 0));
        after.putDouble(event.value).putLong(event.ts).putLong(record.timestamp());
        store.put(record.key(), after.array());
        tally(before, -1);
        tally(after.array(), 1);
    }

    /** Adds a unit's result to the bucket of its deadline, or takes it out. */
    private void tally(byte[] bytes, int sign) {
        ByteBuffer unit = ByteBuffer.wrap(bytes);
        int cell = unit.getInt();
        long exposed = unit.getLong(TS_AT), arrived = unit.getLong(ARRIVAL_AT);
        long deadline = arrived + windowMs + graceMs;
        if (cell < 0 || deadline / BUCKET_MS < firstOpenBucket) return;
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
        double[] bucket = openBuckets.computeIfAbsent(deadline / BUCKET_MS, key -> new double[totals.length]);
        bucket[CELL * cell] += sign;
        bucket[CELL * cell + 1] += sign * purchased;
        bucket[CELL * cell + 2] += sign * revenue;
        bucket[CELL * cell + 3] += sign * revenue * revenue;
    }

    private void closeBefore(long watermark, Record<byte[], byte[]> record, int partition) {
        firstOpenBucket = watermark;
        Map<Long, double[]> due = openBuckets.headMap(watermark);
        if (due.isEmpty()) return;
        for (double[] bucket : due.values()) Arrays.setAll(totals, index -> totals[index] + bucket[index]);
        due.clear();
        ByteBuffer saved = ByteBuffer.allocate(Long.BYTES + Double.BYTES * totals.length).putLong(watermark);
        saved.asDoubleBuffer().put(totals);
        store.put(CLOSED_KEY, saved.array());
        byte[] report = JSON.toJSONBytes(Map.of("partition", partition, "totals", totals));
        context.forward(record.withKey(new byte[] {(byte) partition}).withValue(report), "totals");
    }

    /** Larger memtables with a filter of their own, and no compression. */
    public static final class RocksDbTuning implements RocksDBConfigSetter {
        @Override
        public void setConfig(String store, Options options, Map<String, Object> configs) {
            options.setWriteBufferSize(64 << 20).setCompressionType(CompressionType.NO_COMPRESSION);
            options.setMemtablePrefixBloomSizeRatio(0.05).setMemtableWholeKeyFiltering(true);
        }

        @Override
        public void close(String store, Options options) {}
    }

    private static Topology topology(JSONObject settings, String storeKind, boolean cache) {
        KeyValueBytesStoreSupplier supplier = switch (storeKind) {
            case "rocksdb" -> Stores.persistentKeyValueStore("state");
            case "tree" -> Stores.inMemoryKeyValueStore("state");
            // The only hash table among the built-in stores. It holds 33 million units before it evicts any.
            case "hash" -> Stores.lruMap("state", (1 << 22) - 1);
            default -> throw new IllegalArgumentException("store is " + storeKind + ", not rocksdb, tree or hash");
        };
        var store = Stores.keyValueStoreBuilder(supplier, Serdes.ByteArray(), Serdes.ByteArray());
        String prefix = settings.getString("prefix");
        return new Topology()
                .addSource("events", prefix + ".exposures", prefix + ".outcomes")
                .addProcessor("job", () -> new Peer(settings), "events")
                .addStateStore(cache ? store.withCachingEnabled() : store, "job")
                .addSink("decisions", prefix + ".decisions", "job")
                .addSink("totals", prefix + ".totals", "job");
    }

    public static void main(String[] arguments) {
        System.setProperty("org.slf4j.simpleLogger.defaultLogLevel", "warn");
        JSONObject settings = JSON.parseObject(arguments[0]);
        JSONObject tuning = settings.getJSONObject("tuning");
        Properties config = new Properties();
        config.put("application.id", settings.getString("prefix"));
        config.put("bootstrap.servers", settings.getString("broker"));
        config.put("state.dir", settings.getString("directory"));
        config.put("default.key.serde", Serdes.ByteArraySerde.class);
        config.put("default.value.serde", Serdes.ByteArraySerde.class);
        config.put("commit.interval.ms", 1000 * settings.getLongValue("commit_interval_s"));
        config.put("rocksdb.config.setter", RocksDbTuning.class);
        config.put("statestore.cache.max.bytes", 256 << 20);
        config.put("buffered.records.per.partition", 100_000);
        config.put("max.poll.records", 1000);
        config.put("receive.buffer.bytes", 4 << 20);
        config.put("send.buffer.bytes", 4 << 20);
        config.put("acks", "all");
        config.put("linger.ms", 100);
        config.put("batch.size", 512 << 10);
        config.put("buffer.memory", 128 << 20);
        // The job orders the two topics itself, by a watermark, so a task need never wait for one of them.
        config.put("max.task.idle.ms", -1);
        config.putAll(tuning);
        var topology = topology(settings, tuning.getString("store"), tuning.getBooleanValue("cache"));
        KafkaStreams streams = new KafkaStreams(topology, config);
        streams.setStateListener((state, previous) -> {
            if (state == KafkaStreams.State.ERROR) Runtime.getRuntime().halt(1);
        });
        Runtime.getRuntime().addShutdownHook(new Thread(streams::close));
        streams.start();
    }
}
