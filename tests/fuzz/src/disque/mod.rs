//! Both ends of a session of Disque.

mod broker;
mod user;

pub use broker::Broker;
pub use user::User;
