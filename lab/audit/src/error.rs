//! Why an audit could not be made.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the broker does not answer: {0}")]
    Broker(String),
    #[error("the topic {0} does not exist")]
    NoTopic(String),
    #[error("the topic {topic} could not be read to its end: {cause}")]
    Behind { topic: String, cause: String },
    #[error(transparent)]
    Mock(#[from] mock_service::api::MockError),
}

impl From<rdkafka::error::KafkaError> for Error {
    fn from(error: rdkafka::error::KafkaError) -> Self {
        Self::Broker(error.to_string())
    }
}
