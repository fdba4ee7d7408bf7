//! Messages in the AMQP 1.0 format, which every Streams client shares.
//!
//! Build a [`Message`] to send. Read a received one through a [`MessageView`], which borrows the
//! bytes and decodes a section only when asked for it.
//!
//! ```
//! use tickmq_core::stream::message::{Message, MessageView};
//!
//! let encoded = Message::new("hello").subject("greeting").property("attempt", 3).to_bytes();
//!
//! let view = MessageView::parse(&encoded)?;
//! assert_eq!(view.body(), b"hello");
//! assert_eq!(view.properties()?.subject, Some("greeting"));
//! assert_eq!(view.property("attempt")?.and_then(|value| value.as_i64()), Some(3));
//! # Ok::<(), tickmq_core::Error>(())
//! ```

mod compound;
mod encoding;
mod fields;
mod layout;
mod outgoing;
mod section;
mod setters;
mod value;
mod view;

pub use compound::{Array, Described, List, Map, Nesting};
pub use fields::{Header, MessageId, Properties};
pub use layout::{BodyKind, Layout};
pub use outgoing::Message;
pub use value::{Timestamp, Value};
pub use view::MessageView;
