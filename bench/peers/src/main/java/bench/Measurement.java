package bench;

import com.sun.management.OperatingSystemMXBean;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.concurrent.TimeUnit;

/** Times a peer as measure.rs does. The public fields are explained in plan.rs. */
final class Measurement {
  private static final OperatingSystemMXBean SYSTEM =
      ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);

  public long records;
  public double seconds;
  public double cpuSeconds;
  public double peakRssMb;
  public Double p99Ms;
  public long faults;

  static Measurement of(Trial trial) throws InterruptedException, IOException {
    var warmUp = new Measurement();
    var timed = new Measurement();
    for (int pass = 1; ; pass++) {
      var handler = new Handler(trial);
      Runnable stop = Peers.start(trial, trial.group() + "-" + pass, handler);
      if (!handler.firstCall.await(60, TimeUnit.SECONDS)) {
        throw new IllegalStateException("no record came within a minute");
      }
      warmUp.watch(handler, trial.warmUpSeconds());
      timed.watch(handler, trial.seconds());
      timed.faults += handler.faults.sum();
      if (timed.seconds >= trial.seconds()) {
        String status = Files.readString(Path.of("/proc/self/status"));
        timed.peakRssMb = Long.parseLong(status.split("VmHWM:\\s*")[1].split(" ")[0]) * 1024 / 1e6;
        return timed;
      }
      stop.run();
    }
  }

  /** Adds what happens until this covers so many seconds, or the pass is over. */
  private void watch(Handler handler, double wantedSeconds) throws InterruptedException {
    if (seconds >= wantedSeconds || handler.unfinishedKeys.getCount() == 0) {
      return;
    }
    handler.latenciesInMicros.clear();
    long handledBefore = handler.handled();
    long cpuBefore = SYSTEM.getProcessCpuTime();
    long began = System.nanoTime();
    handler.unfinishedKeys.await((long) ((wantedSeconds - seconds) * 1e9), TimeUnit.NANOSECONDS);
    records += handler.handled() - handledBefore;
    seconds += (System.nanoTime() - began) / 1e9;
    cpuSeconds += (SYSTEM.getProcessCpuTime() - cpuBefore) / 1e9;

    long[] sorted =
        handler.latenciesInMicros.stream().mapToLong(Long::longValue).sorted().toArray();
    p99Ms = sorted.length == 0 ? null : sorted[(int) (sorted.length * 99L / 100)] / 1e3;
  }
}
