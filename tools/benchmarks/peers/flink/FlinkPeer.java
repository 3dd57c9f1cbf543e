import com.alibaba.fastjson2.JSON;
import com.alibaba.fastjson2.JSONObject;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Properties;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.state.ListState;
import org.apache.flink.api.common.state.ListStateDescriptor;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.java.functions.KeySelector;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.reader.deserializer.KafkaRecordDeserializationSchema;
import org.apache.flink.core.memory.DataInputView;
import org.apache.flink.core.memory.DataOutputView;
import org.apache.flink.runtime.state.FunctionInitializationContext;
import org.apache.flink.runtime.state.FunctionSnapshotContext;
import org.apache.flink.streaming.api.checkpoint.CheckpointedFunction;
import org.apache.flink.streaming.api.datastream.DataStreamUtils;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.KeyedProcessFunction;
import org.apache.flink.types.Value;
import org.apache.flink.util.Collector;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.ProducerRecord;

/**
 * The job in Flink's DataStream API, on a local cluster, with keyed state on the heap and at-least-once checkpoints.
 *
 * <p>One subtask owns every key group, so the source may be reinterpreted as keyed. Source, job and sink are then
 * one chain, which serializes nothing but checkpoints. Fetching and sending have threads of their own.
 */
public final class FlinkPeer {
    /** A key that is neither decoded nor written a character at a time, as a String would be. */
    public static final class Unit implements Value {
        private byte[] id;
        private int hash;

        public Unit() {}

        Unit(byte[] id) {
            this.id = id;
            hash = Arrays.hashCode(id);
        }

        @Override
        public void write(DataOutputView out) throws IOException {
            out.writeShort(id.length);
            out.write(id);
        }

        @Override
        public void read(DataInputView in) throws IOException {
            id = new byte[in.readUnsignedShort()];
            in.readFully(id);
            hash = Arrays.hashCode(id);
        }

        @Override
        public int hashCode() {
            return hash;
        }

        @Override
        public boolean equals(Object other) {
            return other instanceof Unit unit && Arrays.equals(id, unit.id);
        }
    }

    public static final class Incoming {
        public Job.Input input;
        public byte[] key, value;
        public int partition;
        public long offset, arrival;
    }

    public static final class Outgoing {
        public boolean isDecision;
        public byte[] key, value;
    }

    private static final class Reader implements KafkaRecordDeserializationSchema<Incoming> {
        @Override
        public void deserialize(ConsumerRecord<byte[], byte[]> record, Collector<Incoming> out) {
            Incoming incoming = new Incoming();
            incoming.input = Job.Input.of(record.topic());
            incoming.key = record.key();
            incoming.value = record.value();
            incoming.partition = record.partition();
            incoming.offset = record.offset();
            incoming.arrival = record.timestamp();
            out.collect(incoming);
        }

        @Override
        public TypeInformation<Incoming> getProducedType() {
            return TypeInformation.of(Incoming.class);
        }
    }

    private record Writer(String decisions, String totals) implements KafkaRecordSerializationSchema<Outgoing> {
        @Override
        public ProducerRecord<byte[], byte[]> serialize(Outgoing outgoing, KafkaSinkContext context, Long timestamp) {
            return new ProducerRecord<>(outgoing.isDecision ? decisions : totals, outgoing.key, outgoing.value);
        }
    }

    /** Buckets in operator state close the windows, which is far cheaper than a timer for each unit. */
    private static final class Jobs extends KeyedProcessFunction<Unit, Incoming, Outgoing>
            implements CheckpointedFunction, Job.Host {
        private final JSONObject settings;
        private transient List<Job> byPartition;
        private transient ValueState<byte[]> unit;
        private transient ListState<byte[]> buckets;
        private transient Incoming incoming;
        private transient Outgoing outgoing;
        private transient Collector<Outgoing> out;

        Jobs(JSONObject settings) {
            this.settings = settings;
        }

        @Override
        public void initializeState(FunctionInitializationContext context) throws Exception {
            unit = context.getKeyedStateStore().getState(new ValueStateDescriptor<>("unit", byte[].class));
            buckets = context.getOperatorStateStore().getListState(new ListStateDescriptor<>("buckets", byte[].class));
            outgoing = new Outgoing();
            byPartition = new ArrayList<>();
            var saved = buckets.get().iterator();
            for (int partition = 0; partition < settings.getIntValue("partitions"); partition++) {
                byPartition.add(new Job(settings, partition, this));
                if (context.isRestored()) byPartition.get(partition).restore(saved.next());
            }
        }

        @Override
        public void snapshotState(FunctionSnapshotContext context) throws Exception {
            buckets.update(byPartition.stream().map(job -> job.save(true)).toList());
        }

        @Override
        public void processElement(Incoming incoming, Context context, Collector<Outgoing> out) {
            this.incoming = incoming;
            this.out = out;
            Job job = byPartition.get(incoming.partition);
            job.process(incoming.input, incoming.key, incoming.value, incoming.offset, incoming.arrival);
        }

        @Override
        public byte[] loadUnit() {
            try {
                return unit.value();
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }

        @Override
        public void storeUnit(byte[] bytes) {
            try {
                unit.update(bytes);
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }

        @Override
        public void publishDecision(byte[] json) {
            publish(true, incoming.key, json);
        }

        @Override
        public void publishTotals(byte[] json) {
            publish(false, new byte[] {(byte) incoming.partition}, json);
        }

        private void publish(boolean isDecision, byte[] key, byte[] value) {
            outgoing.isDecision = isDecision;
            outgoing.key = key;
            outgoing.value = value;
            out.collect(outgoing);
        }
    }

    private static Configuration configuration(JSONObject settings) {
        Configuration config = new Configuration();
        config.setString("parallelism.default", "1");
        config.setString("pipeline.object-reuse", "true");
        config.setString("pipeline.generic-types", "false");
        // The job keeps its own watermark.
        config.setString("pipeline.auto-watermark-interval", "0");
        config.setString("state.backend.type", "hashmap");
        config.setString("execution.checkpointing.mode", "AT_LEAST_ONCE");
        config.setString("execution.checkpointing.dir", Path.of(settings.getString("directory")).toUri().toString());
        config.setString("io.tmp.dirs", settings.getString("directory"));
        // A failed checkpoint must end the run, or its cost would go unseen.
        config.setString("restart-strategy.type", "none");
        config.setString("rest.bind-address", "127.0.0.1");
        settings.getJSONObject("tuning").forEach((setting, value) -> config.setString(setting, (String) value));
        return config;
    }

    /** The settings that start with "consumer." or "producer." are the Kafka clients'. */
    private static Properties client(JSONObject settings, String role) {
        Properties properties = new Properties();
        properties.put("bootstrap.servers", settings.getString("broker"));
        properties.put("receive.buffer.bytes", String.valueOf(4 << 20));
        properties.put("send.buffer.bytes", String.valueOf(4 << 20));
        properties.put("enable.metrics.push", "false");
        properties.put("register." + role + ".metrics", "false");
        settings.getJSONObject("tuning").forEach((setting, value) -> {
            if (setting.startsWith(role + ".")) properties.put(setting.substring(role.length() + 1), value);
        });
        return properties;
    }

    public static void main(String[] arguments) throws Exception {
        JSONObject settings = JSON.parseObject(arguments[0]);
        String prefix = settings.getString("prefix");
        var source = KafkaSource.<Incoming>builder()
                .setTopics(settings.getList("inputs", String.class))
                .setGroupId(prefix)
                .setProperties(client(settings, "consumer"))
                .setDeserializer(new Reader())
                .build();
        var sink = KafkaSink.<Outgoing>builder()
                .setKafkaProducerConfig(client(settings, "producer"))
                .setDeliveryGuarantee(DeliveryGuarantee.AT_LEAST_ONCE)
                .setRecordSerializer(new Writer(prefix + ".decisions", prefix + ".totals"))
                .build();
        var environment = StreamExecutionEnvironment.createLocalEnvironment(configuration(settings));
        var events = environment.fromSource(source, WatermarkStrategy.noWatermarks(), "events");
        KeySelector<Incoming, Unit> byUnit = incoming -> new Unit(incoming.key);
        var unitType = TypeInformation.of(Unit.class);
        var keyed = settings.getJSONObject("tuning").getBooleanValue("shuffle")
                ? events.keyBy(byUnit, unitType)
                : DataStreamUtils.reinterpretAsKeyedStream(events, byUnit, unitType);
        keyed.process(new Jobs(settings)).sinkTo(sink);
        environment.execute();
    }
}
