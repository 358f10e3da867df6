package bench;

import java.nio.ByteBuffer;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicLongArray;
import java.util.concurrent.atomic.LongAdder;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.IntStream;

/** The peers' handler, for one pass over the topic. It does what handler.rs does. */
final class Handler {
  private static final long NANOS_PER_MILLI = 1_000_000;

  /** Each key's state has a cache line to itself, since neighbouring keys run on other threads. */
  private static final int STRIDE = 8;

  final LongAdder faults = new LongAdder();
  final Queue<Long> latenciesInMicros = new ConcurrentLinkedQueue<>();
  final CountDownLatch firstCall = new CountDownLatch(1);
  final CountDownLatch unfinishedKeys;

  private final Trial trial;

  /** A key's next record, its attempts, and what its last call computed. */
  private final AtomicLongArray keys;

  Handler(Trial trial) {
    this.trial = trial;
    keys = new AtomicLongArray(trial.keys() * STRIDE);
    for (int key = 0; key < trial.keys(); key++) {
      keys.set(key * STRIDE, key);
    }
    unfinishedKeys = new CountDownLatch((int) Math.min(trial.keys(), trial.records()));
  }

  /** Says whether the call succeeded. */
  boolean call(byte[] value) {
    if (trial.callMs() > 0) {
      sleep();
    }
    if (firstCall.getCount() > 0) {
      firstCall.countDown();
    }
    ByteBuffer fields = ByteBuffer.wrap(value);
    long number = fields.getLong(0);
    int key = (int) (number % trial.keys());
    int next = key * STRIDE;
    int attempt = next + 1;
    if (trial.cpuSteps() > 0) {
      keys.setOpaque(next + 2, compute(number));
    }
    if (number != keys.getPlain(next)) {
      faults.increment();
    }
    if ((trial.failurePercent() > 0 && fails(number, keys.getPlain(attempt)))
        || (trial.steady() && key % 100 == 0)) {
      keys.setPlain(attempt, keys.getPlain(attempt) + 1);
      return false;
    }
    keys.setOpaque(next, number + trial.keys());
    keys.setPlain(attempt, 0);
    if (trial.steady()) {
      latenciesInMicros.add(
          ChronoUnit.MICROS.between(Instant.EPOCH, Instant.now()) - fields.getLong(8));
    }
    if (number + trial.keys() >= trial.records()) {
      unfinishedKeys.countDown();
    }
    return true;
  }

  long handled() {
    return IntStream.range(0, trial.keys())
        .mapToLong(key -> keys.getOpaque(key * STRIDE) / trial.keys())
        .sum();
  }

  /** Ends on a whole millisecond as Tokio's timer does, so that all calls are equally long. */
  private void sleep() {
    long end =
        (Math.floorDiv(System.nanoTime(), NANOS_PER_MILLI) + trial.callMs() + 1) * NANOS_PER_MILLI;
    for (long left = end - System.nanoTime(); left > 0; left = end - System.nanoTime()) {
      LockSupport.parkNanos(left);
    }
  }

  private long compute(long bits) {
    for (int step = 0; step < trial.cpuSteps(); step++) {
      bits = mix(bits);
    }
    return bits;
  }

  private boolean fails(long number, long attempt) {
    return (mix(mix(number * 64 + attempt)) >>> 33) % 100 < trial.failurePercent();
  }

  private static long mix(long bits) {
    return (bits ^ (bits >>> 32)) * 0x9E3779B97F4A7C15L;
  }
}
