import com.alibaba.fastjson2.JSON;
import com.alibaba.fastjson2.JSONReader;
import com.alibaba.fastjson2.util.Fnv;
import java.time.Instant;

/** The rules of the source in production.py, written out by hand. */
public final class SegmentCall {
    private static final String EXPOSURE = "Checkout Started", ORDER = "Order Completed";
    private static final long TYPE = Fnv.hashCode64("type"), EVENT = Fnv.hashCode64("event");

    public static final class Properties {
        public String experiment, country, platform;
        public double total;
    }

    public String anonymousId, messageId, event;
    public Instant timestamp;
    public Properties properties;

    /** Null for a call that matches no rule, of which nothing is built, and no more is read than it takes to tell. */
    static SegmentCall parseIfMatching(byte[] json) {
        try (JSONReader reader = JSONReader.of(json)) {
            reader.nextIfObjectStart();
            for (int matched = 0; matched < 2; ) {
                if (reader.nextIfObjectEnd()) return null;
                long field = reader.readFieldNameHashCode();
                if (field != TYPE && field != EVENT) {
                    reader.skipValue();
                    continue;
                }
                String text = reader.readString();
                if (!(field == TYPE ? "track".equals(text) : EXPOSURE.equals(text) || ORDER.equals(text))) return null;
                matched++;
            }
        }
        return JSON.parseObject(json, SegmentCall.class);
    }

    boolean isExposure() {
        return event.equals(EXPOSURE);
    }

    Job.Event exposure() {
        Job.Event exposure = toEvent();
        exposure.experiment = properties.experiment;
        exposure.attributes = new Job.Attributes();
        exposure.attributes.country = properties.country;
        exposure.attributes.platform = properties.platform;
        return exposure;
    }

    Job.Event purchase() {
        Job.Event outcome = toEvent();
        outcome.metric = "purchase";
        return outcome;
    }

    Job.Event revenue() {
        Job.Event outcome = toEvent();
        outcome.metric = "revenue";
        outcome.value = properties.total;
        return outcome;
    }

    private Job.Event toEvent() {
        Job.Event mapped = new Job.Event();
        mapped.unit = anonymousId;
        mapped.id = messageId;
        mapped.ts = timestamp.toEpochMilli();
        return mapped;
    }
}
