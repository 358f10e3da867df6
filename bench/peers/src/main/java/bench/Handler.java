package bench;

import com.sun.management.OperatingSystemMXBean;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.LongAdder;

/** The peers' handler. It does what handler.rs does, from many threads. */
final class Handler {
  record Measurement(
      long records,
      double seconds,
      double cpuSeconds,
      double peakRssMb,
      Double p99Ms,
      long faults) {}

  private record Mark(long nanos, long cpuNanos, long handled) {}

  private static final OperatingSystemMXBean SYSTEM =
      ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);
  private static final long GOLDEN_RATIO = 0x9E3779B97F4A7C15L;

  /** Each key's state has a cache line to itself, since neighbouring keys run on other threads. */
  private static final int STRIDE = 8;

  private final Trial trial;

  /** A key's next record, then its attempts. A subject that keeps key order also guards these. */
  private final long[] keys;

  private final LongAdder handled = new LongAdder();
  private final LongAdder faults = new LongAdder();
  private final Queue<Long> latencies = new ConcurrentLinkedQueue<>();
  private final CountDownLatch firstCall = new CountDownLatch(1);
  private final CountDownLatch finishedKeys;
  private volatile Mark began;

  Handler(Trial trial) {
    this.trial = trial;
    keys = new long[trial.keys() * STRIDE];
    for (int key = 0; key < trial.keys(); key++) {
      keys[key * STRIDE] = key;
    }
    finishedKeys = new CountDownLatch((int) Math.min(trial.keys(), trial.records()));
  }

  /** Says whether the call succeeded. */
  boolean call(byte[] value) {
    if (began == null) {
      begin();
    }
    if (trial.callMs() > 0) {
      try {
        Thread.sleep(trial.callMs());
      } catch (InterruptedException closing) {
        Thread.currentThread().interrupt();
        return false;
      }
    }
    ByteBuffer fields = ByteBuffer.wrap(value);
    long number = fields.getLong(0);
    int key = (int) (number % trial.keys());
    int next = key * STRIDE;
    int attempt = next + 1;
    if (number != keys[next]) {
      faults.increment();
    }
    if ((trial.failurePercent() > 0 && fails(number, keys[attempt]))
        || (trial.steady() && key % 100 == 0)) {
      keys[attempt]++;
      return false;
    }
    keys[next] = number + trial.keys();
    keys[attempt] = 0;
    if (trial.steady()) {
      latencies.add(ChronoUnit.MICROS.between(Instant.EPOCH, Instant.now()) - fields.getLong(8));
    }
    handled.increment();
    if (keys[next] >= trial.records()) {
      finishedKeys.countDown();
    }
    return true;
  }

  private boolean fails(long number, long attempt) {
    long mixed = (number * 64 + attempt) * GOLDEN_RATIO;
    return (((mixed ^ (mixed >>> 32)) * GOLDEN_RATIO) >>> 33) % 100 < trial.failurePercent();
  }

  private synchronized void begin() {
    if (began == null) {
      began = mark();
      firstCall.countDown();
    }
  }

  private Mark mark() {
    return new Mark(System.nanoTime(), SYSTEM.getProcessCpuTime(), handled.sum());
  }

  /** After the warm-up, waits until all records are handled or the time is up. */
  Measurement measure(double warmUpSeconds, double limitSeconds)
      throws InterruptedException, IOException {
    if (!firstCall.await(60, TimeUnit.SECONDS)) {
      throw new IllegalStateException("no record came within a minute");
    }
    Mark from = began;
    if (warmUpSeconds > 0) {
      Thread.sleep((long) (warmUpSeconds * 1e3));
      latencies.clear();
      from = mark();
    }
    boolean finished = finishedKeys.await((long) (limitSeconds * 1e3), TimeUnit.MILLISECONDS);
    Mark to = mark();
    long missing = finished ? Math.abs(trial.records() - to.handled()) : 0;
    long[] sorted = latencies.stream().mapToLong(Long::longValue).sorted().toArray();
    return new Measurement(
        to.handled() - from.handled(),
        (to.nanos() - from.nanos()) / 1e9,
        (to.cpuNanos() - from.cpuNanos()) / 1e9,
        peakRssMb(),
        sorted.length == 0 ? null : sorted[(int) (sorted.length * 99L / 100)] / 1e3,
        faults.sum() + missing);
  }

  private static double peakRssMb() throws IOException {
    String status = Files.readString(Path.of("/proc/self/status"));
    return Long.parseLong(status.split("VmHWM:\\s*")[1].split(" ")[0]) * 1024 / 1e6;
  }
}
