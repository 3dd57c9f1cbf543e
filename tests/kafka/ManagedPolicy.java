import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses topic settings as a managed service does: some by name, and some by value. */
public class ManagedPolicy implements CreateTopicPolicy {
    private static final Set<String> KEPT = Set.of("min.cleanable.dirty.ratio", "unclean.leader.election.enable");
    private static final Map<String, Long> LEAST = Map.of("segment.bytes", 52_428_800L, "segment.ms", 14_400_000L);
    private static final Map<String, Long> MOST = Map.of("max.message.bytes", 8_388_608L);

    public void validate(RequestMetadata request) {
        request.configs().forEach((key, value) -> {
            if (KEPT.contains(key)) throw new PolicyViolationException("a setting is not allowed");
            if (LEAST.containsKey(key) && Long.parseLong(value) < LEAST.get(key))
                throw new PolicyViolationException(key + " is too small");
            if (MOST.containsKey(key) && Long.parseLong(value) > MOST.get(key))
                throw new PolicyViolationException(key + " is too large");
        });
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
