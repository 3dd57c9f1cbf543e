import com.alibaba.fastjson2.JSON;
import com.alibaba.fastjson2.JSONObject;
import java.time.Duration;
import java.util.Arrays;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.PunctuationType;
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
 * The job in Kafka Streams, on the Processor API with a changelog.
 *
 * <p>The open buckets stay on the heap, since a restarted task can work them out from the stored units.
 */
public final class StreamsPeer implements Processor<byte[], byte[], byte[], byte[]>, Job.Host {
    private static final byte[] CLOSED_KEY = {0};

    private final JSONObject settings;
    private ProcessorContext<byte[], byte[]> context;
    private KeyValueStore<byte[], byte[]> store;
    private Job job;
    private Record<byte[], byte[]> record;
    private boolean hasNews;

    StreamsPeer(JSONObject settings) {
        this.settings = settings;
    }

    @Override
    public void init(ProcessorContext<byte[], byte[]> context) {
        this.context = context;
        store = context.getStateStore("state");
        job = new Job(settings, context.taskId().partition(), this);
        byte[] closed = store.get(CLOSED_KEY);
        if (closed != null) job.restore(closed);
        try (var units = store.all()) {
            units.forEachRemaining(unit -> {
                if (!Arrays.equals(unit.key, CLOSED_KEY)) job.tally(unit.value, 1);
            });
        }
        if (settings.getBooleanValue("so_far")) {
            Duration interval = Duration.ofSeconds(settings.getLongValue("commit_interval_s"));
            context.schedule(interval, PunctuationType.WALL_CLOCK_TIME, now -> {
                if (hasNews) job.publishSoFar();
                hasNews = false;
            });
        }
    }

    @Override
    public void process(Record<byte[], byte[]> record) {
        this.record = record;
        RecordMetadata source = context.recordMetadata().orElseThrow();
        job.process(Job.Input.of(source.topic()), record.key(), record.value(), source.offset(), record.timestamp());
    }

    @Override
    public byte[] loadUnit() {
        return store.get(record.key());
    }

    @Override
    public void storeUnit(byte[] unit) {
        store.put(record.key(), unit);
        hasNews = true;
    }

    @Override
    public void publishDecision(byte[] json) {
        context.forward(record.withValue(json), "decisions");
    }

    @Override
    public void publishTotals(byte[] json) {
        store.put(CLOSED_KEY, job.save(false));
        context.forward(record.withKey(new byte[] {(byte) context.taskId().partition()}).withValue(json), "totals");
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
                .addSource("events", settings.getList("inputs", String.class).toArray(String[]::new))
                .addProcessor("job", () -> new StreamsPeer(settings), "events")
                .addStateStore(cache ? store.withCachingEnabled() : store, "job")
                .addSink("decisions", prefix + ".decisions", "job")
                .addSink("totals", prefix + ".totals", "job");
    }

    public static void main(String[] arguments) {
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
        config.put("receive.buffer.bytes", 4 << 20);
        config.put("send.buffer.bytes", 4 << 20);
        config.put("acks", "all");
        config.put("enable.metrics.push", false);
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
