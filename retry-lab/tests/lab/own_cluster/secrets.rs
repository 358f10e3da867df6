//! A secret is not shown, even when it is written where or how it should not be.

use super::{LESSON, LETTERS, PAGE, PRODUCER, RELAY, RUN, assert_ends_with, assert_succeeds};
use crate::support::{lab, scenario_file};

#[test]
fn a_password_in_the_address_is_never_shown() {
    for arguments in [PRODUCER, LESSON, RELAY, PAGE, RUN, LETTERS, &["up"]] {
        let mut command = lab(arguments.iter().copied());
        let address = "SASL_PLAINTEXT://app:hunter2@127.0.0.1:1";
        command.envs([
            ("KAFKA_BOOTSTRAP_SERVER", address),
            ("LISTEN_ADDR", "127.0.0.1:0"),
        ]);
        assert_ends_with(&command, &["KAFKA_SASL_PASSWORD"]);
        assert!(!assert_succeeds(command.arg("--help")).contains("hunter2"));
    }
}

#[test]
fn a_password_in_an_argument_that_is_refused_is_not_shown() {
    for (arguments, cause) in [
        (
            &["up", "--set", "sasl.password=hunter2"][..],
            "is KAFKA_SASL_PASSWORD",
        ),
        (&["up", "KAFKA_SASL_PASSWORD=hunter2"], "no service"),
        (
            &["run", "--all", "--set", "KAFKA_SASL_PASWORD=hunter2"],
            "the nearest is KAFKA_SASL_PASSWORD",
        ),
        (
            &["check", "--env", "DB_PASSWORD hunter2", "--", "true"],
            "expected NAME=VALUE",
        ),
        (&["list", "DB_PASSWORD=hunter2"], "unexpected argument"),
    ] {
        assert_ends_with(&lab(arguments.iter().copied()), &[cause]);
    }
}

#[test]
fn a_password_on_a_wrong_line_of_a_file_is_not_shown() {
    let folder = tempfile::tempdir().unwrap();
    for lines in [
        "[services.no-retry-consumer]\nKAFKA_SASL_PASSWORD = hunter2",
        "[services.no-retry-consumer]\nKAFKA_SASL_PASWORD = 'hunter2'",
        "\nservices.no-retry-consumer = '''\nKAFKA_SASL_PASSWORD hunter2'''",
    ] {
        let file = scenario_file(&folder, "wrong", lines);
        assert_ends_with(&lab(["run", &file]), &["wrong.toml:2", "KAFKA_SASL_PAS"]);
    }
    let file = scenario_file(&folder, "check", "env = ['DB_PASSWORD hunter2']");
    let check = lab(["check", "--config", &file, "--", "true"]);
    assert_ends_with(&check, &["check.toml:1", "expected NAME=VALUE"]);
}
