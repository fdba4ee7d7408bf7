//! The settings of a producer.

use super::check_reference;
use crate::stream::wire::Compression;
use crate::{Error, Result, SendLimits};

/// The settings of a producer.
#[derive(Debug, Clone, Default)]
pub struct ProducerOptions {
    /// Turns deduplication on. Only one producer of a stream may use a name at a time.
    pub name: Option<String>,
    /// The bounds on its unconfirmed messages.
    pub limits: SendLimits,
    /// How it packs messages.
    pub batching: Batching,
}

/// How a producer packs messages.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Batching {
    /// One entry for each message, which every client can read.
    #[default]
    Plain,
    /// As `Plain`, and each message may have a filter value.
    Filtered,
    /// Whatever is waiting goes out as one entry, which spares the broker most of its work.
    SubEntries {
        /// The most messages in one entry.
        max_messages: u16,
        /// How the entry is compressed.
        compression: Compression,
    },
}

impl ProducerOptions {
    pub(crate) fn validate(&self) -> Result<()> {
        self.name.as_deref().map_or(Ok(()), check_reference)?;
        self.limits.validate()?;
        match self.batching {
            Batching::SubEntries { max_messages: 0, .. } => {
                Err(Error::invalid("a sub-entry must hold at least one message"))
            }
            // Fails now, rather than at the first send, if the codec is not in this build.
            Batching::SubEntries { compression, .. } => compression.compress(&[]).map(drop),
            Batching::Plain | Batching::Filtered => Ok(()),
        }
    }
}
