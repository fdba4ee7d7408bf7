//! Turning the application's jobs into bodies and back.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Why a job could not be written or read.
pub type MarshalError = Box<dyn std::error::Error + Send + Sync>;

/// The format of a [`Queue`](super::Queue)'s jobs. It runs in the caller's task, under no lock.
///
/// ```
/// use tickmq_core::disque::{MarshalError, Marshaler};
///
/// struct Decimal;
///
/// impl Marshaler<u64> for Decimal {
///     fn marshal(&self, job: &u64) -> Result<Vec<u8>, MarshalError> {
///         Ok(job.to_string().into_bytes())
///     }
///
///     fn unmarshal(&self, body: &[u8]) -> Result<u64, MarshalError> {
///         Ok(str::from_utf8(body)?.parse()?)
///     }
/// }
/// ```
pub trait Marshaler<T>: Send + Sync + 'static {
    /// The body for `job`.
    fn marshal(&self, job: &T) -> Result<Vec<u8>, MarshalError>;

    /// The job in `body`.
    fn unmarshal(&self, body: &[u8]) -> Result<T, MarshalError>;
}

/// JSON, for any type that serde can write and read.
#[derive(Debug, Clone, Copy, Default)]
pub struct Json;

impl<T: Serialize + DeserializeOwned> Marshaler<T> for Json {
    fn marshal(&self, job: &T) -> Result<Vec<u8>, MarshalError> {
        Ok(serde_json::to_vec(job)?)
    }

    fn unmarshal(&self, body: &[u8]) -> Result<T, MarshalError> {
        Ok(serde_json::from_slice(body)?)
    }
}

/// The bytes as they are, for `Vec<u8>`, `Bytes` and the like.
#[derive(Debug, Clone, Copy, Default)]
pub struct Raw;

impl<T: AsRef<[u8]> + From<Vec<u8>>> Marshaler<T> for Raw {
    fn marshal(&self, job: &T) -> Result<Vec<u8>, MarshalError> {
        Ok(job.as_ref().to_vec())
    }

    fn unmarshal(&self, body: &[u8]) -> Result<T, MarshalError> {
        Ok(body.to_vec().into())
    }
}
