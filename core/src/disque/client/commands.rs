//! Disque's commands, one method each.

use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::{AddJob, Client, GetJob, Scan, owned, router};
use crate::disque::wire::{Command, IdVerb, RawCommand, Reply, ServerTime};
use crate::disque::{Hello, Info, Job, JobId, JobInfo, Pause, QueueInfo, Route, Value};
use crate::{Body, Endpoint, Operation, Result};

/// A command about a fetched job goes to the node that delivered it, while that is connected. All
/// others go to the node in use.
impl Client {
    /// `ADDJOB`: adds a job, and gives its id.
    pub fn add_job<'a>(&self, queue: impl AsRef<[u8]>, body: impl Into<Body<'a>>) -> AddJob {
        AddJob::new(self.clone(), owned(queue), Ok(body.into().into_bytes()))
    }

    /// `GETJOB`: fetches from the first of `queues` that has a job.
    pub fn get_job(&self, queues: impl IntoIterator<Item: AsRef<[u8]>>) -> GetJob {
        GetJob::new(self.clone(), queues.into_iter().map(owned).collect())
    }

    /// `ACKJOB`: marks jobs as done. It counts those that the node held, and zero is no failure:
    /// a node without a copy passes the word on.
    pub fn ack_job(&self, ids: impl IntoIterator<Item = JobId>) -> Operation<u64> {
        self.run_on_jobs(IdVerb::Ack, ids)
    }

    /// `FASTACK`: as [`ack_job`](Self::ack_job), with less traffic between nodes and more
    /// duplicates after a fault.
    pub fn fast_ack(&self, ids: impl IntoIterator<Item = JobId>) -> Operation<u64> {
        self.run_on_jobs(IdVerb::FastAck, ids)
    }

    /// `NACK`: queues failed jobs again at once, ahead of newer ones, and counts those queued.
    pub fn nack(&self, ids: impl IntoIterator<Item = JobId>) -> Operation<u64> {
        self.run_on_jobs(IdVerb::Nack, ids)
    }

    /// `ENQUEUE`: queues jobs now, cutting any delay short, and counts those queued.
    pub fn enqueue(&self, ids: impl IntoIterator<Item = JobId>) -> Operation<u64> {
        self.run_on_jobs(IdVerb::Enqueue, ids)
    }

    /// `DEQUEUE`: takes jobs off their queue until their retry, and counts them.
    pub fn dequeue(&self, ids: impl IntoIterator<Item = JobId>) -> Operation<u64> {
        self.run_on_jobs(IdVerb::Dequeue, ids)
    }

    /// `DELJOB`: deletes one node's copies of jobs, and counts them. Others are still delivered.
    pub fn delete_job(&self, ids: impl IntoIterator<Item = JobId>) -> Operation<u64> {
        self.run_on_jobs(IdVerb::Delete, ids)
    }

    /// `WORKING`: restarts a job's retry timer, and gives the time that it now has.
    pub fn working(&self, id: JobId) -> Operation<Duration> {
        self.run_at(self.route_of(&id), Command::Working(id))
    }

    /// `SHOW`: the node's view of a job, if it knows it.
    pub fn show(&self, id: JobId) -> Operation<Option<JobInfo>> {
        self.run_at(self.route_of(&id), Command::Show(id))
    }

    /// `QLEN`: the jobs queued on this node. Other nodes may have more.
    pub fn queue_len(&self, queue: impl AsRef<[u8]>) -> Operation<u64> {
        self.run(Command::QueueLen(owned(queue)))
    }

    /// `QPEEK`: up to `count` of the oldest queued jobs, or if it is negative of the newest.
    pub fn queue_peek(&self, queue: impl AsRef<[u8]>, count: i64) -> Operation<Vec<Job>> {
        self.run(Command::QueuePeek { queue: owned(queue), count })
    }

    /// `QSTAT`: the node's view of a queue, if it has it.
    pub fn queue_stat(&self, queue: impl AsRef<[u8]>) -> Operation<Option<QueueInfo>> {
        self.run(Command::QueueStat(owned(queue)))
    }

    /// `QSCAN`: the names of the node's queues.
    pub fn scan_queues(&self) -> Scan<Bytes> {
        Scan::new(self.clone(), Command::QueueScan(Default::default(), Default::default()))
    }

    /// `JSCAN`: the node's jobs.
    pub fn scan_jobs(&self) -> Scan<JobId> {
        Scan::new(self.clone(), Command::JobScan(Default::default(), Default::default()))
    }

    /// `PAUSE`: replaces a queue's pause on this node, and gives the new one.
    pub fn pause(&self, queue: impl AsRef<[u8]>, state: Pause) -> Operation<Pause> {
        self.run(Command::Pause { queue: owned(queue), state: Some(state), broadcast: false })
    }

    /// `PAUSE … bcast`: as [`pause`](Self::pause), on every node that this one reaches.
    pub fn pause_everywhere(&self, queue: impl AsRef<[u8]>, state: Pause) -> Operation<Pause> {
        self.run(Command::Pause { queue: owned(queue), state: Some(state), broadcast: true })
    }

    /// `PAUSE … state`: how a queue is paused on this node.
    pub fn pause_state(&self, queue: impl AsRef<[u8]>) -> Operation<Pause> {
        self.run(Command::Pause { queue: owned(queue), state: None, broadcast: false })
    }

    /// `HELLO`: the node's view of the cluster. An empty host is replaced by the one dialled.
    pub fn hello(&self) -> Operation<Hello> {
        let client = self.clone();
        Operation::new(async move {
            let (node, mut hello) = client.ask::<Hello>(&client.route, Command::Hello).await?;
            hello.fill_empty_hosts(&node);
            Ok(hello)
        })
    }

    /// `INFO`: the node's figures, of one section such as `"jobs"` or of all.
    pub fn info<'a>(&self, section: impl Into<Option<&'a str>>) -> Operation<Info> {
        self.run(Command::Info(section.into().map(owned)))
    }

    /// `TIME`: the node's wall clock.
    pub fn time(&self) -> Operation<SystemTime> {
        let time = self.run::<ServerTime>(Command::Time);
        Operation::new(async move { Ok(time.await?.0) })
    }

    /// Any other command, such as `CLUSTER` or `CONFIG`. It is never sent twice.
    ///
    /// One that may block or spoil its connection (GETJOB, ADDJOB, AUTH, QUIT, MONITOR, SHUTDOWN)
    /// gets a connection of its own, which ends with its first reply or the request timeout.
    ///
    /// ```
    /// # async fn run(client: tickmq_core::disque::Client) -> tickmq_core::Result<()> {
    /// let is_leaving = client.command("CLUSTER", ["LEAVING"]).await?.as_bytes() == Some(b"yes");
    /// # Ok(()) }
    /// ```
    pub fn command(
        &self,
        name: impl AsRef<[u8]>,
        arguments: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Operation<Value> {
        let arguments = arguments.into_iter().map(owned).collect();
        self.run(Command::Raw(RawCommand { name: owned(name), arguments }))
    }

    /// The typed reply to `command`, and the node that gave it.
    pub(super) async fn ask<T: Reply>(
        &self,
        route: &Route,
        command: Command,
    ) -> Result<(Endpoint, T)> {
        let response = router::request(&self.handle, command, route, false).await?;
        let reply = response.frame.parse().map_err(|error| error.at(&response.node))?;
        Ok((response.node, reply))
    }

    fn run<T: Reply + 'static>(&self, command: Command) -> Operation<T> {
        self.run_at(self.route.clone(), command)
    }

    fn run_at<T: Reply + 'static>(&self, route: Route, command: Command) -> Operation<T> {
        let client = self.clone();
        Operation::new(async move { Ok(client.ask(&route, command).await?.1) })
    }

    /// One command for each node that delivered some of the jobs.
    fn run_on_jobs(&self, verb: IdVerb, ids: impl IntoIterator<Item = JobId>) -> Operation<u64> {
        let (client, mut ids) = (self.clone(), Vec::from_iter(ids));
        ids.sort_by_key(JobId::delivered_by);
        Operation::new(async move {
            let mut total = 0_u64;
            for group in ids.chunk_by(|a, b| a.delivered_by() == b.delivered_by()) {
                let (route, command) =
                    (client.route_of(&group[0]), Command::Ids(verb, group.to_vec()));
                total = total.saturating_add(client.ask(&route, command).await?.1);
            }
            Ok(total)
        })
    }

    fn route_of(&self, id: &JobId) -> Route {
        if self.route == Route::Current { Route::of_job(id) } else { self.route.clone() }
    }
}
