//! The commands that the page offers, for the way that this stack was started.

use common::settings::{BadSetting, Env, Name, Names};
use lessons::{Experiment, LESSONS};
use serde::Deserialize;

#[derive(Deserialize)]
struct Variables {
    compose_files: Option<Names>,
    compose_project: Option<Name>,
    /// Each is `VARIABLE=PORT`, with no port if the shell did not set it.
    compose_ports: Option<Names>,
    up_command: Option<String>,
}

#[derive(Debug)]
pub(crate) enum Commands {
    /// Compose, with the stack's ports, project and files.
    Compose(String),
    /// The whole `retry-lab up`. Its processes and its records end with it.
    Up(String),
    /// Each service was started by itself.
    ByHand,
}

fn options(experiment: &Experiment) -> impl Iterator<Item = String> {
    let service = experiment.service;
    (experiment.variables.iter())
        .map(move |(name, value)| format!(" --set {service}.{name}={value}"))
}

fn without(up: &str, experiment: &Experiment) -> String {
    let remove = |up: String, option: String| up.replace(&format!("{option} "), " ");
    options(experiment)
        .fold(format!("{up} "), remove)
        .trim_end()
        .to_owned()
}

impl Commands {
    pub(crate) fn read(env: &Env) -> Result<Self, BadSetting> {
        let variables: Variables = env.read()?;
        Ok(match (variables.up_command, variables.compose_files) {
            (Some(up), _) => Self::Up(up),
            (None, Some(Names(files))) => {
                let program = match variables.compose_project {
                    Some(Name(project)) => format!("docker compose -p {project}"),
                    None => "docker-compose".to_owned(),
                };
                let mut words = variables.compose_ports.unwrap_or_default().0;
                words.retain(|port| !port.ends_with('='));
                words.push(format!("{program} -f {}", files.join(" -f ")));
                Self::Compose(words.join(" "))
            }
            (None, None) => Self::ByHand,
        })
    }

    /// What to do with any of the commands.
    pub(crate) fn instruction(&self) -> &'static str {
        match self {
            Self::Compose(_) => {
                "Run this where you started the stack, with any -p or -f of your own:"
            }
            Self::Up(_) => "Stop the stack with Ctrl-C, and run this in its place:",
            Self::ByHand => "Stop that service, and start it with its other variables and these:",
        }
    }

    pub(crate) fn to_try(&self, experiment: &Experiment) -> String {
        let service = experiment.service;
        match self {
            Self::Compose(compose) => {
                format!("{compose} -f docker-compose.try.yml up -d --no-deps {service}")
            }
            Self::Up(up) => without(up, experiment) + &String::from_iter(options(experiment)),
            Self::ByHand => {
                let changes =
                    (experiment.variables.iter()).map(|(name, value)| format!("{name}={value} "));
                format!("{}retry-lab service {service}", String::from_iter(changes))
            }
        }
    }

    pub(crate) fn to_start_over(&self) -> Option<String> {
        match self {
            Self::Compose(compose) => {
                let under_a_profile = LESSONS.iter().filter(|lesson| lesson.has_profile);
                let profiles = Vec::from_iter(under_a_profile.map(|it| it.anchor())).join(",");
                Some(format!(
                    "COMPOSE_PROFILES={profiles} {compose} down --volumes && {compose} up -d"
                ))
            }
            Self::Up(up) => {
                let experiments = LESSONS.iter().filter_map(|it| it.experiment());
                Some(experiments.fold(up.clone(), |up, it| without(&up, &it)))
            }
            Self::ByHand => None,
        }
    }

    /// `retry-lab`, run from where it reaches the broker as the page does.
    pub(crate) fn retry_lab(&self) -> String {
        match self {
            Self::Compose(compose) => format!("{compose} run --rm --no-deps lab"),
            Self::Up(up) => match format!("{up} ").split_once(" up ") {
                Some((program, _)) => program.to_owned(),
                None => Self::ByHand.retry_lab(),
            },
            Self::ByHand => "retry-lab".to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_given_for_the_way_that_the_stack_was_started() {
        let lesson = lessons::of("limited-retriable-consumer-group").unwrap();
        let to_try = |variables: &[(&str, &str)]| {
            let commands = Commands::read(&Env::new(crate::DEFAULTS, variables.iter().copied()));
            commands.unwrap().to_try(&lesson.experiment().unwrap())
        };
        let files = ("COMPOSE_FILES", "a.yml,b.yml");
        let rest =
            "-f a.yml -f b.yml -f docker-compose.try.yml up -d --no-deps limited-retries-consumer";
        assert_eq!(to_try(&[files]), format!("docker-compose {rest}"));
        assert_eq!(
            to_try(&[files, ("COMPOSE_PROJECT", "p")]),
            format!("docker compose -p p {rest}")
        );
        let ports = ("COMPOSE_PORTS", "A=,B=9,C=");
        assert_eq!(
            to_try(&[files, ports]),
            format!("B=9 docker-compose {rest}")
        );
        let changed = "./lab up --set limited-retries-consumer.KAFKA_NUMBER_RETRY=30";
        assert_eq!(to_try(&[("UP_COMMAND", "./lab up")]), changed);
        assert_eq!(to_try(&[("UP_COMMAND", changed)]), changed);
        let start_over = Commands::Up(changed.to_owned()).to_start_over();
        assert_eq!(start_over.as_deref(), Some("./lab up"));
        assert_eq!(
            to_try(&[]),
            "KAFKA_NUMBER_RETRY=30 retry-lab service limited-retries-consumer"
        );
    }
}
