//! Both ends of a session of AMQP 0-9-1.

mod broker;
mod user;

pub use broker::Broker;
pub use user::User;
