//! Request and reply.

use std::sync::Arc;
use std::time::Duration;

use super::router::{Asked, Handle};
use super::{Builder, Client};
use crate::amqp::{Answer, Message, ProducerOptions, Received, Target};
use crate::machine::ProducerId;
use crate::{Operation, Result, SendLimits};

/// Sends requests and waits for their replies, over direct reply-to. Clones share its channel, and
/// many requests may wait at once.
///
/// A request is never sent twice. If the connection is lost, those on their way fail.
///
/// ```no_run
/// # use tickmq_core::amqp::{Client, Message, Target};
/// # async fn run(client: Client) -> tickmq_core::Result<()> {
/// // One side asks.
/// let reply = client.requester("prices").await?.request("sku-7").await?;
///
/// // The other answers.
/// let replies = client.producer(Target::exchange("")).await?;
/// let mut requests = client.consumer("prices").await?;
/// while let Some(request) = requests.next().await.transpose()? {
///     replies.send(Message::new("9.50").in_reply_to(&request)?).await?;
///     request.ack();
/// }
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Requester {
    channel: Arc<CloseOnDrop>,
    timeout: Option<Duration>,
}

#[derive(Debug)]
struct CloseOnDrop {
    handle: Handle,
    id: ProducerId,
}

/// The settings of a requester.
#[derive(Debug, Clone)]
pub struct RequesterOptions(ProducerOptions);

impl Client {
    /// Opens a requester: for a queue, given its name, or for any other [`Target`].
    pub fn requester(&self, target: impl Into<Target>) -> Builder<RequesterOptions> {
        self.build(RequesterOptions(ProducerOptions::requester(target)))
    }
}

impl Builder<RequesterOptions> {
    /// The bounds on requests that the broker has not confirmed. `max_messages` also bounds those
    /// that wait for a reply. Past them a request fails at once, as `Unavailable`.
    pub fn limits(self, limits: SendLimits) -> Self {
        self.set(|options| options.0.limits = limits)
    }
}

impl IntoFuture for Builder<RequesterOptions> {
    type Output = Result<Requester>;
    type IntoFuture = Operation<Requester>;

    fn into_future(self) -> Operation<Requester> {
        let (handle, RequesterOptions(options)) = (self.client.handle, self.settings);
        Operation::new(async move {
            let (id, opened) =
                Asked::with(&handle, |core, now| core.machine.open_producer(now, options))?;
            let channel = Arc::new(CloseOnDrop { handle, id });
            opened.await.map(|_| Requester { channel, timeout: None })
        })
    }
}

impl Requester {
    /// A clone that waits this long for each reply, instead of for the request timeout.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    /// Sends `message` and waits for its reply. A request that matches no queue fails at once.
    ///
    /// It sets `reply_to` and `correlation_id`. Unless the message has an expiration, it expires
    /// with the wait for its reply.
    ///
    /// # Cancel safety
    ///
    /// The request may still be handled. Its reply is discarded.
    pub async fn request<'a>(&self, message: impl Into<Message<'a>>) -> Result<Received> {
        let (CloseOnDrop { handle, id }, message) = (&*self.channel, message.into());
        match Asked::new(handle, |machine, now| machine.call(now, *id, message, self.timeout))?
            .await?
        {
            Answer::Reply(reply) => Ok(reply),
            _ => unreachable!("only a reply answers a call"),
        }
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.handle.with_now(|core, now| core.machine.close_producer(now, self.id));
    }
}
