//! Adding one job, for its id.

use std::time::SystemTime;

use bytes::Bytes;

use super::{Client, router};
use crate::disque::machine::display_name;
use crate::disque::wire::{Command, add_option_setters};
use crate::disque::{AddOptions, JobId};
use crate::setters::setters;
use crate::{Error, Fate, Operation, Result};

/// An ADDJOB, sent when awaited. It gives the job's id, or an error with the job's
/// [`fate`](Error::fate).
///
/// ```
/// # use std::time::Duration;
/// # async fn run(client: tickmq_core::disque::Client) -> tickmq_core::Result<()> {
/// let id = client.add_job("mail", "hello").replicate(2).retry(Duration::from_secs(30)).await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "nothing is added unless this is awaited"]
pub struct AddJob {
    client: Client,
    queue: Bytes,
    /// An error if the job could not be marshaled.
    body: Result<Bytes>,
    options: AddOptions,
    due: Option<SystemTime>,
    resend: bool,
}

impl AddJob {
    pub(super) fn new(client: Client, queue: Bytes, body: Result<Bytes>) -> Self {
        Self { client, queue, body, options: AddOptions::default(), due: None, resend: false }
    }

    add_option_setters!(options);

    setters! {
        /// Replaces all options.
        options(options: AddOptions) => options = options;
        /// Queues the job at `time` by the node's clock, in place of a delay. Its TTL then counts
        /// from that time. A time more than 5 s in the past is an error.
        at(time: SystemTime) => due = Some(time);
        /// Whether to add the job again if the reply is lost, which may make two jobs of it. By
        /// default the error's fate is [`Unknown`](Fate::Unknown) instead.
        resend(is_on: bool) => resend = is_on;
    }

    async fn command(&self) -> Result<Command> {
        let (body, mut options) = (self.body.clone()?, self.options);
        if let Some(due) = self.due {
            options = options.scheduled(due, self.client.time().await?)?;
        }
        Ok(Command::AddJob { queue: self.queue.clone(), body, options })
    }
}

impl IntoFuture for AddJob {
    type Output = Result<JobId>;
    type IntoFuture = Operation<JobId>;

    fn into_future(self) -> Operation<JobId> {
        Operation::new(async move {
            let fail = |error: Error, fate| error.about(&display_name(&self.queue)).with_fate(fate);
            let command = self.command().await.map_err(|error| fail(error, Fate::NotSent))?;
            let Client { handle, route } = &self.client;
            let response = router::request(handle, command, route, self.resend).await?;
            response.frame.parse().map_err(|error| fail(error.at(&response.node), Fate::Unknown))
        })
    }
}
