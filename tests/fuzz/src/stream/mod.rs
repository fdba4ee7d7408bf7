//! Both ends of a session of Streams.

mod broker;
mod user;

pub use broker::Broker;
pub use user::User;
