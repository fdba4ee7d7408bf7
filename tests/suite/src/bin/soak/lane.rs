//! One producer and one consumer, and the account of every message between them.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use futures_lite::future::{or, zip};
use tickmq_core::{Confirm, Fate, Result, Statistics};
use tickmq_suite::Runtime;

pub const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// Past this a send has no outcome. It leaves a margin for a busy machine.
const OUTCOME_LIMIT: Duration = SEND_TIMEOUT.saturating_mul(2);
/// How long a lane may take to catch up once the faults have ended.
const CATCH_UP_LIMIT: Duration = Duration::from_mins(2);
const BURST: usize = 10;
const PAUSE: Duration = Duration::from_millis(200);

pub struct Lane<'a> {
    pub name: String,
    pub rt: Runtime,
    ready: &'a AtomicUsize,
    is_over: &'a AtomicBool,
    rng: RefCell<Rng>,
    /// By message number, with room for hours, so that the heap's growth is none of its doing.
    records: RefCell<Vec<Record>>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Record {
    outcome: Option<Result<(), Fate>>,
    deliveries: u8,
}

impl<'a> Lane<'a> {
    pub fn new(
        name: String,
        rt: Runtime,
        rng: Rng,
        ready: &'a AtomicUsize,
        is_over: &'a AtomicBool,
    ) -> Self {
        Self {
            name,
            rt,
            ready,
            is_over,
            rng: rng.into(),
            records: Vec::with_capacity(1 << 20).into(),
        }
    }

    /// Sends and receives until the soak is over and every confirmed message has arrived.
    ///
    /// `open_spares` opens and drops other handles meanwhile, to show what that leaks.
    pub async fn work(
        &self,
        send: impl AsyncFn(&[u8]) -> Result<Confirm>,
        mut receive: impl AsyncFnMut() -> Result<usize>,
        open_spares: impl AsyncFn(),
    ) {
        self.ready.fetch_add(1, Relaxed);
        let (confirms, to_await) = smol::channel::unbounded();
        let sending = async move {
            while !self.is_over.load(Relaxed) {
                for _ in 0..BURST {
                    if let Some(sent) = self.send_next(&send).await {
                        confirms.try_send(sent).expect("an open channel");
                    }
                }
                self.rt.sleep(PAUSE).await;
            }
            send
        };
        let settling = async {
            while let Ok((number, confirm)) = to_await.recv().await {
                self.settle(number, confirm).await;
            }
        };
        let churning = async {
            while !self.is_over.load(Relaxed) {
                self.rt.sleep(PAUSE * 25).await;
                open_spares().await;
            }
        };
        let producing = async {
            let ((send, ()), ()) = zip(zip(sending, settling), churning).await;
            let has_caught_up = self.rt.timeout(CATCH_UP_LIMIT, self.catch_up(&send)).await;
            assert!(has_caught_up.is_some(), "stuck, or lost: {:?}", self.missing());
        };
        let consuming = async {
            loop {
                let number = receive().await.expect("the consumer goes on");
                let deliveries = &mut self.records.borrow_mut()[number].deliveries;
                *deliveries = deliveries.saturating_add(1);
            }
        };
        or(producing, consuming).await;
    }

    /// Prints the lane's figures, and checks that nothing arrived that was said not to be sent.
    pub fn report(&self, statistics: Statistics) {
        let records = self.records.borrow();
        let with = |outcome| records.iter().filter(move |it| it.outcome == Some(outcome));
        let [unknown, not_sent, rejected] =
            [Fate::Unknown, Fate::NotSent, Fate::Rejected].map(|fate| with(Err(fate)).count());
        let (sent, confirmed) = (records.len(), with(Ok(())).count());
        let repeated = records.iter().filter(|it| it.deliveries > 1).count();
        println!(
            "{:<20} {sent} sent: {confirmed} confirmed, {unknown} unknown, {not_sent} not sent, \
             {rejected} rejected; {} lost, {repeated} repeated; {} recoveries",
            self.name,
            self.missing().len(),
            statistics.recoveries,
        );
        assert_eq!(confirmed + unknown + not_sent + rejected, sent, "a send has no outcome");
        assert_eq!(statistics.confirmed, confirmed as u64, "the client counts otherwise");
        assert!(with(Err(Fate::NotSent)).all(|it| it.deliveries == 0), "an unsent one arrived");
    }

    async fn send_next(
        &self,
        send: impl AsyncFn(&[u8]) -> Result<Confirm>,
    ) -> Option<(usize, Confirm)> {
        let number = self.records.borrow().len();
        self.records.borrow_mut().push(Record::default());
        let size = if self.rng.borrow_mut().u8(..) == 0 { 20_000 } else { 100 };
        let body = (number as u64).to_be_bytes().repeat(size / 8);
        match self.rt.timeout(OUTCOME_LIMIT, send(&body)).await.expect("a send ends in time") {
            Ok(confirm) => return Some((number, confirm)),
            Err(error) => self.note(number, Err(error)),
        }
        None
    }

    async fn settle(&self, number: usize, confirm: Confirm) -> bool {
        let outcome = self.rt.timeout(OUTCOME_LIMIT, confirm).await;
        self.note(number, outcome.expect("a send has its outcome in time"));
        self.records.borrow()[number].outcome == Some(Ok(()))
    }

    fn note(&self, number: usize, outcome: Result<()>) {
        self.records.borrow_mut()[number].outcome =
            Some(outcome.map_err(|error| error.fate().expect("a failed send has a fate")));
    }

    /// One last message shows that the producer still works.
    async fn catch_up(&self, send: impl AsyncFn(&[u8]) -> Result<Confirm>) {
        self.rt
            .until(async || match self.send_next(&send).await {
                Some((number, confirm)) => self.settle(number, confirm).await,
                None => false,
            })
            .await;
        self.rt.until(async || self.missing().is_empty()).await;
    }

    /// The confirmed messages that have not arrived.
    fn missing(&self) -> Vec<usize> {
        let is_missing = |it: &Record| it.outcome == Some(Ok(())) && it.deliveries == 0;
        let records = self.records.borrow();
        (0..records.len()).filter(|&number| is_missing(&records[number])).collect()
    }
}

/// The number that a body is made of.
pub fn number_in(body: &[u8]) -> usize {
    let (words @ [first, ..], []) = body.as_chunks() else { panic!("a body is cut short") };
    assert!(words.iter().all(|word| word == first), "a body is corrupt");
    u64::from_be_bytes(*first) as usize
}
