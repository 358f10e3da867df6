package bench;

import tools.jackson.databind.PropertyNamingStrategies;
import tools.jackson.databind.json.JsonMapper;

/** Runs the trial in its one argument, and prints the measurement. Both are JSON. */
public final class Main {
  private Main() {}

  public static void main(String[] arguments) {
    int status = 0;
    try {
      var json =
          JsonMapper.builder().propertyNamingStrategy(PropertyNamingStrategies.SNAKE_CASE).build();
      System.out.println(json.writeValueAsString(run(json.readValue(arguments[0], Trial.class))));
    } catch (Exception error) {
      error.printStackTrace();
      status = 1;
    }
    // The peer's threads would keep the process alive.
    Runtime.getRuntime().halt(status);
  }

  private static Handler.Measurement run(Trial trial) throws Exception {
    // Spring would be through a no-op topic before it is warm, so it first reads it in other
    // groups.
    // All else warms up as it goes, which also keeps the start of its threads out of the figures.
    boolean rehearses = trial.subject().startsWith("spring-kafka") && trial.callMs() == 0;
    double warmUp = trial.warmUpSeconds();
    for (int pass = 0; rehearses && warmUp > 0; pass++) {
      var handler = new Handler(trial);
      Runnable stop = Peers.start(trial, trial.group() + "-warm-up-" + pass, handler);
      warmUp -= Math.max(1, handler.measure(0, warmUp).seconds());
      stop.run();
    }
    var handler = new Handler(trial);
    Peers.start(trial, trial.group(), handler);
    return handler.measure(warmUp, trial.limitSeconds());
  }
}
