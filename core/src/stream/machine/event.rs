//! What a [`ClientMachine`](super::ClientMachine) has to tell.

use super::Answer;
use crate::machine::{ConsumerId, ProducerId, RequestId};
use crate::stream::Filter;
use crate::window::Settled;
use crate::{Result, StateChange};

/// What a [`ClientMachine`](super::ClientMachine) has to tell.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// How the first connection went. After an error the machine finishes.
    Connected(Result<()>),
    /// The one answer to a request.
    Answered(RequestId, Result<Answer>),
    /// Some of a producer's messages have their outcome, and their room is free.
    Settled(ProducerId, Settled),
    /// [`next_item`](super::ClientMachine::next_item) has something for this consumer.
    Readable(ConsumerId),
    /// A connection, producer or consumer changed its state.
    State(StateChange),
    /// It is time for [`update_secret`](super::ClientMachine::update_secret).
    SecretWanted,
    /// The filter of a consumer that has closed. Its closure is the application's, so it is handed
    /// back to be dropped outside of any lock.
    Released(Filter),
}
