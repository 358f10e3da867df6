//! How a library tells of its work, since none prints.

/// Takes the latest state of a job. The job is over when this is dropped.
pub type Status = Box<dyn Fn(&str) + Send + Sync>;

pub trait Progress: Sync {
    /// A job that takes a while begins.
    fn start(&self, name: &str) -> Status;

    /// Something that the user should know, and that is no part of the result.
    fn note(&self, text: &str);
}
