//! Transactions. Their sends and settlements wait here, and go out together with `tx.commit`, so
//! that nothing is ever written between a commit and its answer.

use super::channel::{Call, Lane, Owner, Step};
use super::link::Side;
use super::outbox::unroutable;
use super::{Answer, ClientMachine, Requeue, Verdict};
use crate::Settlement;
use crate::amqp::message::{Framing, check_size};
use crate::amqp::wire::MethodId;
use crate::amqp::{BrokerError, Connection, Message, Received, Target};
use crate::buffer::WriteQueue;
use crate::machine::{ConsumerId, RequestId};
use crate::time::Time;
use crate::{Error, ErrorKind, Fate, Result};

const BASIC_PUBLISH: MethodId = MethodId(60, 40);

#[derive(Debug, Default)]
pub(super) struct Transaction {
    next: Commit,
    /// Known once a channel has been open.
    framing: Option<Framing>,
    /// Why a settlement of the next commit can no longer be made, so that the rest must not be.
    broken_by: Option<Error>,
    /// The first message that the commit on its way could not route.
    returned: Option<Error>,
}

/// What one commit makes happen.
#[derive(Debug, Default)]
pub(super) struct Commit {
    messages: WriteQueue,
    settlements: Vec<(u64, Verdict)>,
    is_sent: bool,
}

impl Transaction {
    /// Adds the settlement of a delivery, which has no tag if it is stale.
    pub(super) fn settle(&mut self, tag: Option<u64>, verdict: Verdict) -> Settlement {
        let Some(tag) = tag else {
            let message = "a delivery in the transaction has since gone back to its queue";
            self.broken_by.get_or_insert_with(|| Error::new(ErrorKind::ConnectionLost, message));
            return Settlement::Stale;
        };
        self.next.settlements.push((tag, verdict));
        Settlement::Accepted
    }
}

impl Commit {
    pub(super) fn write_contents(
        &mut self,
        connection: &mut Connection,
        channel: u16,
    ) -> Result<()> {
        self.is_sent = true;
        connection.out().append(&mut self.messages);
        for &(tag, verdict) in &self.settlements {
            connection.send(channel, &verdict.method(tag))?;
        }
        Ok(())
    }

    /// Adds to the commit's error what became of it.
    pub(super) fn explain(&self, error: Error) -> Error {
        // A message that cost the whole connection may have been another channel's.
        let said =
            error.detail::<BrokerError>().filter(|_| error.kind() != ErrorKind::ConnectionLost);
        let blamed = said.map(|said| said.method);
        error.with_fate(match (self.is_sent, blamed == Some(BASIC_PUBLISH)) {
            (false, _) => Fate::NotSent,
            (true, true) => Fate::Rejected,
            (true, false) => Fate::Unknown,
        })
    }

    /// The commit that undoes this one: it sends nothing, and puts the deliveries back.
    fn undone(self) -> Self {
        let put_back = |(tag, _)| (tag, Verdict::Nack(Requeue::Yes));
        Self {
            settlements: self.settlements.into_iter().map(put_back).collect(),
            ..Self::default()
        }
    }
}

impl ClientMachine {
    /// Opens a channel for transactions. Its id serves as a consumer's does: to `get` within it, to
    /// settle what it got, and to close it.
    pub fn open_transaction(&mut self, now: Time) -> Result<(ConsumerId, RequestId)> {
        self.check_running()?;
        let (id, lane) = self.add_consumer(Side::Publishing, None, Some(Transaction::default()))?;
        Ok((id, self.await_consumer(now, id, lane)))
    }

    /// Adds a persistent, mandatory message to the next commit.
    pub fn stage(
        &mut self,
        id: ConsumerId,
        target: &Target,
        mut message: Message<'_>,
    ) -> Result<()> {
        target.validate()?;
        let renamed = self.record.renamed().get(&target.routing_key);
        let renamed = renamed.filter(|_| target.exchange.is_empty()).map(Target::queue);
        let target = renamed.as_ref().unwrap_or(target);
        let mut head = std::mem::take(&mut self.head);
        let (_, transaction) = self.transaction(id)?;
        let framing = transaction.framing.ok_or_else(|| Error::invalid("it is not open yet"))?;
        framing.encode_head(target, &mut message, &mut head).map_err(|e| e.about(target.name()))?;
        let messages = &mut transaction.next.messages;
        let bytes = messages.len() + message.body.len();
        check_size("the transaction", bytes, "max_message_bytes", framing.max_body_bytes)?;
        framing.write(&head, &mut message, messages);
        self.head = head;
        Ok(())
    }

    /// Makes the sends and settlements since the last commit or rollback take effect together.
    pub fn commit(&mut self, now: Time, id: ConsumerId) -> Result<RequestId> {
        let (lane, transaction) = self.transaction(id)?;
        let commit = std::mem::take(&mut transaction.next);
        match transaction.broken_by.take() {
            None => Ok(self.make_call(now, lane, Step::Commit(Box::new(commit)))),
            Some(cause) => {
                self.undo(now, lane, commit);
                Err(cause.context("the transaction was rolled back").with_fate(Fate::NotSent))
            }
        }
    }

    /// Drops the sends since the last commit or rollback, and requeues the deliveries settled since.
    pub fn rollback(&mut self, now: Time, id: ConsumerId) -> Result<RequestId> {
        let (lane, transaction) = self.transaction(id)?;
        transaction.broken_by = None;
        let undone = std::mem::take(&mut transaction.next).undone();
        if undone.settlements.is_empty() {
            return Ok(self.done());
        }
        Ok(self.make_call(now, lane, Step::Commit(Box::new(undone))))
    }

    pub(super) fn transaction(&mut self, id: ConsumerId) -> Result<(Lane, &mut Transaction)> {
        if !self.consumers.contains_key(&id) {
            return Err(self.gone("transaction"));
        }
        let found =
            self.consumers.get_mut(&id).and_then(|c| Some((c.lane, c.transaction.as_mut()?)));
        found.ok_or_else(|| Error::invalid("the consumer is not transactional"))
    }

    fn undo(&mut self, now: Time, lane: Lane, commit: Commit) {
        if !commit.settlements.is_empty() {
            self.enqueue(now, lane, Call::internal(Step::Commit(Box::new(commit.undone()))));
        }
    }

    /// Frames the transaction's messages for the channel that has just been set up.
    pub(super) fn note_framing(&mut self, id: ConsumerId) {
        let Ok((lane, _)) = self.transaction(id) else { return };
        let framing = self.framing(lane, true, true);
        self.transaction(id).into_iter().for_each(|(_, tx)| tx.framing = Some(framing));
    }

    /// The deliveries that came on the channel are back in their queues.
    pub(super) fn break_transaction(&mut self, now: Time, id: ConsumerId, cause: &Error) {
        let Ok((lane, transaction)) = self.transaction(id) else { return };
        transaction.returned = None;
        if !std::mem::take(&mut transaction.next.settlements).is_empty() {
            transaction.broken_by = Some(cause.clone());
        }
        let has_settlements =
            |call: &Call| matches!(&call.step, Step::Commit(c) if !c.settlements.is_empty());
        let waiting = std::mem::take(&mut self.channel(lane).waiting);
        let (broken, intact) = waiting.into_iter().partition(has_settlements);
        self.channel(lane).waiting = intact;
        broken.into_iter().for_each(|call| self.on_refused(now, call, cause.clone()));
    }

    pub(super) fn on_returned_in_commit(&mut self, id: ConsumerId, message: &Received) {
        if let Ok((_, transaction)) = self.transaction(id) {
            transaction.returned.get_or_insert_with(|| unroutable(message));
        }
    }

    pub(super) fn on_committed(&mut self, lane: Lane, request: Option<RequestId>) {
        let returned = match self.owner(lane) {
            Owner::Consumer(id) => self.transaction(id).ok().and_then(|(_, tx)| tx.returned.take()),
            _ => None,
        };
        let context = "the transaction was committed, but a message in it was dropped";
        self.answer(
            request,
            returned.map_or(Ok(Answer::Done), |error| Err(error.context(context))),
        );
    }

    /// A call was given up before it was sent.
    pub(super) fn on_unsent(&mut self, now: Time, lane: Lane, call: Call, error: Error) {
        let Step::Commit(commit) = call.step else { return self.on_refused(now, call, error) };
        self.answer(call.request, Err(commit.explain(error)));
        self.undo(now, lane, *commit);
    }
}
