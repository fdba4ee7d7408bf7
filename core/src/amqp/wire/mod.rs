//! AMQP 0-9-1 frames to and from bytes, in both directions, with RabbitMQ's extensions.
//!
//! Decoding borrows from its input and allocates nothing.
//!
//! ```
//! use tickmq_core::amqp::wire::{Frame, Method};
//!
//! let mut bytes = Vec::new();
//! Method::BasicAck { delivery_tag: 7, multiple: true }.encode(1, &mut bytes)?;
//! let frame = Frame::peek(&bytes, |_| 4096)?.expect("a whole frame");
//! assert!(matches!(Method::decode(frame.payload)?, Method::BasicAck { delivery_tag: 7, .. }));
//! # Ok::<(), tickmq_core::Error>(())
//! ```

mod field;
mod frame;
mod method;
mod properties;
mod table;
mod text;
mod value;

pub use field::Hidden;
pub use frame::{FRAME_OVERHEAD, Frame, FrameKind, HEARTBEAT, PROTOCOL_HEADER, write_body};
pub use method::{Method, MethodId};
pub use properties::{ContentHeader, Properties};
pub use table::{Array, DEFAULT_MAX_NESTING, Table};
pub use text::Text;
pub use value::Value;
