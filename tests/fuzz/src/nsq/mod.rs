//! Both ends of a session of NSQ.

mod broker;
mod user;

pub use broker::Broker;
pub use user::User;
