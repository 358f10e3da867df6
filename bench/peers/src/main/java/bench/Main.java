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
      var trial = json.readValue(arguments[0], Trial.class);
      System.out.println(json.writeValueAsString(Measurement.of(trial)));
    } catch (Exception error) {
      error.printStackTrace();
      status = 1;
    }
    // The peer's threads would keep the process alive.
    Runtime.getRuntime().halt(status);
  }
}
