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
    // A steady trial warms up as it goes. The others first read the topic in groups of their own.
    double warmedUp = trial.steady() ? trial.warmUpSeconds() : 0;
    for (int pass = 0; warmedUp < trial.warmUpSeconds(); pass++) {
      var handler = new Handler(trial);
      Runnable stop = Peers.start(trial, trial.group() + "-warm-up-" + pass, handler);
      warmedUp += Math.max(1, handler.measure(trial.warmUpSeconds()).seconds() + 0.1);
      stop.run();
    }
    var handler = new Handler(trial);
    Peers.start(trial, trial.group(), handler);
    return handler.measure(trial.limitSeconds());
  }
}
