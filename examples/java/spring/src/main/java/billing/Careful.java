package billing;

import org.apache.kafka.common.TopicPartition;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.context.annotation.Profile;
import org.springframework.core.NestedExceptionUtils;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.DeadLetterPublishingRecoverer;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.util.backoff.BackOff;
import org.springframework.util.backoff.FixedBackOff;
import org.springframework.web.client.RestClientException;
import org.springframework.web.client.RestClientResponseException;

/** Retries a failed call without end, and dead-letters what cannot succeed. */
@Configuration
@Profile("careful")
class Careful {
  private static final BackOff GIVE_UP = new FixedBackOff(0, 0);

  @Bean
  DefaultErrorHandler errorHandler(
      KafkaTemplate<?, ?> kafka, @Value("${REJECTED_TOPIC}") String topic) {
    // A negative partition leaves the choice to the producer.
    var recoverer =
        new DeadLetterPublishingRecoverer(kafka, (record, error) -> new TopicPartition(topic, -1));
    var handler = new DefaultErrorHandler(recoverer, every(1));
    handler.setBackOffFunction((record, error) -> backOff(error));
    return handler;
  }

  private static BackOff backOff(Exception error) {
    if (NestedExceptionUtils.getMostSpecificCause(error)
        instanceof RestClientResponseException answer) {
      int status = answer.getStatusCode().value();
      var headers = answer.getResponseHeaders();
      var retryAfter = headers == null ? null : headers.getFirst("Retry-After");
      if (status == 400 || status == 422) {
        return GIVE_UP;
      }
      return every(
          retryAfter != null && retryAfter.matches("\\d{1,2}") ? Long.parseLong(retryAfter) : 1);
    }
    // The call got no answer, or else the record is not an order.
    return error.getCause() instanceof RestClientException ? every(1) : GIVE_UP;
  }

  private static BackOff every(long seconds) {
    return new FixedBackOff(1000 * seconds, FixedBackOff.UNLIMITED_ATTEMPTS);
  }
}
