//! Tells the library whose fault a failed call is.

use std::collections::BTreeMap;
use std::str::FromStr;

use common::service::CallError;
use common::settings::{BadSetting, Env, Retries, clean};
use kafka_retry::Failure;
use serde::Deserialize;

/// What each status, and a failed connection, says about the record.
pub(crate) struct Failures {
    meanings: BTreeMap<Symptom, Meaning>,
    has_attempt_limit: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Symptom {
    Connection,
    Status(u16),
}

#[derive(Clone, Copy)]
enum Meaning {
    Permanent,
    Unavailable,
    Unauthorized,
    Throttled,
}

#[derive(Deserialize)]
struct Variables {
    permanent_on: Symptoms<false>,
    unavailable_on: Symptoms<true>,
    unauthorized_on: Symptoms<false>,
}

impl Failures {
    pub(crate) fn read(env: &Env, retries: Retries) -> Result<Self, BadSetting> {
        let variables: Variables = env.read()?;
        let mut lists = [
            ("PERMANENT_ON", variables.permanent_on.0, Meaning::Permanent),
            (
                "UNAVAILABLE_ON",
                variables.unavailable_on.0,
                Meaning::Unavailable,
            ),
            (
                "UNAUTHORIZED_ON",
                variables.unauthorized_on.0,
                Meaning::Unauthorized,
            ),
        ];
        // What the user has written takes a status out of another list's default.
        lists.sort_by_key(|(variable, ..)| env.is_given(variable));
        let mut meanings = BTreeMap::from([(Symptom::Status(429), Meaning::Throttled)]);
        let mut chosen_by = BTreeMap::new();
        for (variable, symptoms, meaning) in lists {
            for symptom in symptoms {
                meanings.insert(symptom, meaning);
                if let (Symptom::Status(status), true) = (symptom, env.is_given(variable))
                    && let Some(other) = chosen_by.insert(status, variable)
                    && other != variable
                {
                    return Err(env.refuse(variable, format!("{status} is in {other} too")));
                }
            }
        }
        Ok(Self {
            meanings,
            has_attempt_limit: retries != Retries::Endless,
        })
    }

    pub(crate) fn is_unauthorized(&self, error: &CallError) -> bool {
        let meaning = (error.status()).and_then(|it| self.meanings.get(&Symptom::Status(it)));
        matches!(meaning, Some(Meaning::Unauthorized))
    }

    pub(crate) fn whose_fault(&self, error: CallError) -> Failure {
        let symptom = match &error {
            CallError::Refused(answer) => Symptom::Status(answer.status.as_u16()),
            CallError::Unreachable(_) | CallError::Disconnected(_) => Symptom::Connection,
            // No record causes these, yet one bad replica would have `unavailable` spend attempts.
            CallError::Tls(_) | CallError::NoToken(_) if self.has_attempt_limit => {
                return Failure::throttled(error);
            }
            CallError::Tls(_) | CallError::NoToken(_) => return Failure::unavailable(error),
            _ => return Failure::retry(error),
        };
        let text = match symptom {
            Symptom::Status(300..400) => {
                format!("{error}: redirects are not followed, so check KAFKA_EXTERNAL_SERVICE_URL")
            }
            _ => error.to_string(),
        };
        match self.meanings.get(&symptom) {
            Some(Meaning::Permanent) => Failure::permanent(text),
            Some(Meaning::Unavailable) => Failure::unavailable(text),
            Some(Meaning::Unauthorized) => Failure::unavailable(format!(
                "{text}: the service refuses the login, so check the SERVICE_HEADER_ or SERVICE_OAUTH_ variables"
            )),
            Some(Meaning::Throttled) => Failure::throttled(text),
            None => Failure::retry(text),
        }
    }
}

pub(crate) fn count(error: &CallError) {
    let cause = match error {
        CallError::Refused(answer) => answer.status.as_str(),
        CallError::TimedOut(_) => "timeout",
        CallError::Unreachable(_) | CallError::Disconnected(_) => "connection",
        CallError::Tls(_) => "tls",
        CallError::NoToken(_) => "token",
        CallError::BadAnswer(_) => "answer",
        CallError::Simulated | CallError::NotInLedger | CallError::Stopped => return,
    };
    metrics::counter!("relay_failed_calls_total", "cause" => cause.to_owned()).increment(1);
}

struct Symptoms<const TAKES_CONNECTION: bool>(Vec<Symptom>);

impl<const TAKES_CONNECTION: bool> FromStr for Symptoms<TAKES_CONNECTION> {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = clean(text).to_lowercase();
        let words = text
            .split([',', ' '])
            .filter(|word| !word.is_empty() && text != "none");
        let symptoms = words.map(|word| match (word, word.parse()) {
            ("connection", _) if TAKES_CONNECTION => Ok(Symptom::Connection),
            (_, Ok(status @ 300..600)) => Ok(Symptom::Status(status)),
            _ if TAKES_CONNECTION => Err("expected none, or a list such as connection,502,503,504"),
            _ => Err("expected none, or statuses from 300 to 599 with commas between"),
        });
        symptoms.collect::<Result<_, _>>().map(Self)
    }
}

common::deserialize_from_str!([const TAKES_CONNECTION: bool] Symptoms<TAKES_CONNECTION>);

#[cfg(test)]
mod tests {
    use common::service::Answer;

    use super::*;
    use crate::settings::env_with;

    fn refused(status: u16) -> CallError {
        CallError::Refused(Box::new(Answer {
            status: status.try_into().unwrap(),
            ..Answer::default()
        }))
    }

    fn kinds(variables: &[(&str, &str)], retries: Retries) -> String {
        let failures = Failures::read(&env_with(variables), retries).unwrap();
        let statuses = [302, 400, 401, 403, 429, 500, 503].map(refused);
        let others = [
            CallError::Unreachable(String::new()),
            CallError::Tls(String::new()),
        ];
        let errors = statuses.into_iter().chain(others);
        let kinds = errors.map(|error| match failures.whose_fault(error) {
            failure if failure.is_permanent() => "permanent",
            failure if failure.is_unavailable() => "unavailable",
            failure if failure.is_throttled() => "throttled",
            _ => "retry",
        });
        kinds.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_lists_decide_and_one_that_is_given_wins_over_a_default() {
        assert_eq!(
            kinds(&[], Retries::Endless),
            "retry permanent unavailable retry throttled retry unavailable unavailable unavailable"
        );
        assert_eq!(
            kinds(
                &[("UNAVAILABLE_ON", "Connection, 400,429")],
                Retries::Endless
            ),
            "retry unavailable unavailable retry unavailable retry retry unavailable unavailable"
        );
        assert_eq!(
            kinds(&[("PERMANENT_ON", "401,503,503")], Retries::Endless),
            "retry retry permanent retry throttled retry permanent unavailable unavailable"
        );
    }

    #[test]
    fn a_refused_login_is_an_outage_and_a_refused_certificate_spends_no_attempt() {
        let variables = [("UNAVAILABLE_ON", "NONE"), ("UNAUTHORIZED_ON", "401,403")];
        assert_eq!(
            kinds(&variables, Retries::AtMost(0)),
            "retry permanent unavailable unavailable throttled retry retry retry throttled"
        );
    }

    #[test]
    fn a_bad_list_and_a_status_in_two_lists_are_refused() {
        let error = |given: &[_]| {
            Failures::read(&env_with(given), Retries::Endless)
                .err()
                .unwrap()
                .0
        };
        for text in ["5xx", "200", "none,503"] {
            assert!(error(&[("UNAVAILABLE_ON", text)]).contains("expected none"));
        }
        assert!(error(&[("PERMANENT_ON", "connection")]).starts_with("PERMANENT_ON="));
        assert_eq!(
            error(&[("PERMANENT_ON", "404"), ("UNAVAILABLE_ON", "404")]),
            "UNAVAILABLE_ON=\"404\": 404 is in PERMANENT_ON too"
        );
    }
}
