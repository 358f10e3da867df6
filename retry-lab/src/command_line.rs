//! The command that started `retry-lab up`, as its user would type it again. The page shows it.

use std::collections::BTreeMap;

use common::settings::without_secret;

/// `inherited` are the shell's variables that the stack takes. With `new_topic`, it starts afresh
/// on a cluster that outlives it.
pub(crate) fn again(
    arguments: impl IntoIterator<Item = String>,
    inherited: &BTreeMap<&str, &str>,
    new_topic: Option<&str>,
) -> String {
    let assignments = (inherited.iter()).map(|(name, value)| assignment(name, value));
    let mut words: Vec<String> = Vec::new();
    for argument in arguments {
        let setting = argument.strip_prefix("--set=");
        words.extend(setting.map(|_| "--set".to_owned()));
        words.push(match setting.unwrap_or(&argument).split_once('=') {
            Some((name, value)) => assignment(name, value),
            None => quoted(&without_secret("", &argument)),
        });
    }
    if let Some(topic) = new_topic {
        if let Some(at) = words.iter().position(|it| it.starts_with("KAFKA_TOPIC=")) {
            words.drain(at.saturating_sub(1)..=at);
        }
        words.push(format!("--set KAFKA_TOPIC={topic}"));
    }
    Vec::from_iter(assignments.chain(words)).join(" ")
}

/// A value that may hold a secret is left to the shell, which refuses to run without it.
fn assignment(name: &str, value: &str) -> String {
    let variable = name.rsplit('.').next().unwrap_or(name).to_uppercase();
    let value = match without_secret(&variable, value) == value {
        true => quoted(value),
        false => {
            let variable = variable.replace(|it: char| !it.is_ascii_alphanumeric(), "_");
            format!("\"${{{variable}:?export it first}}\"")
        }
    };
    format!("{}={value}", quoted(name))
}

/// No argument or variable can have the zero byte that this fails for.
pub(crate) fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_quoted_for_a_shell_has_no_secret_and_names_one_topic() {
        let typed = "my lab|up|--set|KAFKA_TOPIC=old|--set=KEY_PREFIX=a;b|--set|kafka_sasl_password=hunter2";
        let inherited = [("KAFKA_SASL_PASSWORD", "hunter2"), ("KEY_COUNT", "2")].into();
        let hidden = r#""${KAFKA_SASL_PASSWORD:?export it first}""#;
        assert_eq!(
            again(typed.split('|').map(String::from), &inherited, Some("new")),
            format!(
                "KAFKA_SASL_PASSWORD={hidden} KEY_COUNT=2 'my lab' up --set KEY_PREFIX='a;b' --set kafka_sasl_password={hidden} --set KAFKA_TOPIC=new"
            )
        );
    }
}
