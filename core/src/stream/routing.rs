//! Which partitions of a super stream a message goes to.

use std::fmt;
use std::sync::Arc;

use super::message::Message;

type Choose = dyn Fn(&str, &Message<'_>, &[String]) -> Vec<usize> + Send + Sync;

/// How a super stream's producer turns a routing key into partitions.
#[derive(Clone, Default)]
pub enum Routing {
    /// One partition, by [`hash_partition`].
    #[default]
    Hash,
    /// Every partition that is bound with the key. The broker is asked once for each key.
    Key,
    /// Your own choice. See [`Routing::custom`].
    Custom(Arc<Choose>),
}

impl Routing {
    /// Routes by `choose`, which gets the key, the message and the partitions' names, and returns
    /// indexes into those.
    pub fn custom(
        choose: impl Fn(&str, &Message<'_>, &[String]) -> Vec<usize> + Send + Sync + 'static,
    ) -> Self {
        Self::Custom(Arc::new(choose))
    }
}

/// The partition for `key`, the same that the official Java, Go and Rust clients pick.
///
/// # Panics
///
/// If `partitions` is zero.
///
/// ```
/// # use tickmq_core::stream::hash_partition;
/// assert_eq!(hash_partition("customer-1001", 7), 4);
/// ```
pub fn hash_partition(key: &str, partitions: usize) -> usize {
    const SEED: u32 = 104_729;
    murmur3::murmur3_32_of_slice(key.as_bytes(), SEED) as usize % partitions
}

impl fmt::Debug for Routing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hash => "Hash",
            Self::Key => "Key",
            Self::Custom(_) => "Custom",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_go_where_the_java_client_sends_them_also_when_the_hash_is_above_2_to_the_31() {
        let expected = [
            ("hello1", 1, 4),
            ("hello2", 0, 2),
            ("customer-1001", 2, 4),
            ("Grüße", 1, 3),
            ("", 1, 3),
        ];
        for (key, of_three, of_seven) in expected {
            assert_eq!(
                (hash_partition(key, 3), hash_partition(key, 7)),
                (of_three, of_seven),
                "{key}"
            );
        }
    }
}
