//! The page under test, on a rig.

use std::time::{Duration, Instant};

use common::Shutdown;
use common::settings::Env;
use serde_json::Value;
use tokio::net::TcpListener;

use crate::rig::{Rig, WAIT};

/// Each text that stands between `open` and `close`.
pub(crate) fn all_between(html: &str, open: &str, close: &str) -> Vec<String> {
    let rests = html.split(open).skip(1);
    rests
        .map(|rest| rest.split(close).next().unwrap().to_owned())
        .collect()
}

pub(crate) struct Page {
    pub(crate) url: String,
    http: reqwest::Client,
    shutdown: Shutdown,
}

impl Drop for Page {
    fn drop(&mut self) {
        self.shutdown.cancel();
    }
}

impl Page {
    pub(crate) async fn start(rig: &Rig, with_mock: bool) -> Self {
        match (with_mock, &rig.embedded) {
            (true, _) => Self::start_with(rig, &[("MOCK_SERVICE_URL", &rig.mock_url)]).await,
            (false, Some(_)) => Self::start_with(rig, &[("KAFKA_GROUP_IDS", &rig.topic)]).await,
            (false, None) => Self::start_with(rig, &[]).await,
        }
    }

    pub(crate) async fn start_with(rig: &Rig, own: &[(&str, &str)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let page = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            http: rig.http.clone(),
            shutdown: Shutdown::new(),
        };
        let places = [
            ("KAFKA_BOOTSTRAP_SERVER", &*rig.broker),
            ("KAFKA_TOPIC", &rig.topic),
        ];
        let variables = [&places, own].concat();
        let (env, stop) = (Env::new(lag_ui::DEFAULTS, variables), page.shutdown.clone());
        tokio::spawn(async move { lag_ui::run(&env, listener, stop).await.unwrap() });
        page
    }

    pub(crate) async fn get(&self, path: &str, query: &[(&str, &str)]) -> String {
        let answer = self
            .http
            .get(format!("{}{path}", self.url))
            .query(query)
            .send()
            .await
            .unwrap();
        answer.error_for_status().unwrap().text().await.unwrap()
    }

    pub(crate) fn change(&self, faults: Value) -> reqwest::RequestBuilder {
        self.http
            .patch(format!("{}/api/faults", self.url))
            .json(&faults)
    }

    pub(crate) async fn groups_when(&self, condition: impl Fn(&Value) -> bool) -> Value {
        let parse = |text: &str| serde_json::from_str(text).unwrap();
        parse(
            &self
                .get_when("/api/groups", |text| condition(&parse(text)))
                .await,
        )
    }

    pub(crate) async fn get_when(&self, path: &str, condition: impl Fn(&str) -> bool) -> String {
        let deadline = Instant::now() + WAIT;
        loop {
            let text = self.get(path, &[]).await;
            if condition(&text) {
                return text;
            }
            assert!(Instant::now() < deadline, "{text}");
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}
