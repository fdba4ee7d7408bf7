//! Publishing at each load, the same for every client.

use std::collections::VecDeque;
use std::error::Error;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use tickmq_core::bytes::Bytes;
use tickmq_core::{Confirm, SendLimits};

use super::bodies::shared_bodies;
use super::ticker::Ticker;
use super::{Load, Meter, Result, Sample, Trial};

/// The most messages that a publisher leaves unconfirmed.
pub const WINDOW: usize = 10_000;

/// A faster pace sends several messages a tick.
const MIN_TICK: Duration = Duration::from_micros(50);

impl Trial {
    /// The unconfirmed messages that tickmq's default limits allow. Other clients are held to it
    /// too: with large bodies, a longer queue costs them CPU.
    pub fn window(&self) -> usize {
        WINDOW.min(SendLimits::default().max_bytes / self.size.mean().max(1))
    }

    /// [`publish_within`](Self::publish_within) for tickmq, which bounds the bytes itself.
    pub async fn publish<C: Future<Output = tickmq_core::Result<T>> + Unpin, T>(
        &self,
        meter: &mut Meter,
        send: impl AsyncFnMut(&[u8]) -> Result<C>,
    ) -> Result {
        self.publish_within(WINDOW, meter, send).await
    }

    /// Sends the trial's messages at its load and awaits each confirm, timing it unless flat out.
    ///
    /// `send` hands one body to the client and gives the future of its confirm.
    pub async fn publish_within<C, T, E>(
        &self,
        window: usize,
        meter: &mut Meter,
        mut send: impl AsyncFnMut(&[u8]) -> Result<C>,
    ) -> Result
    where
        C: Future<Output = std::result::Result<T, E>> + Unpin,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        let mut bodies = self.bodies();
        match self.load {
            Load::FlatOut => {
                let mut pending: VecDeque<C> = VecDeque::with_capacity(window);
                for _ in 0..self.messages {
                    if pending.len() == window
                        && let Some(oldest) = pending.pop_front()
                    {
                        oldest.await.map_err(E::into)?;
                    }
                    pending.push_back(send(bodies.next_body()).await?);
                }
                for confirm in pending {
                    confirm.await.map_err(E::into)?;
                }
            }
            Load::OneAtATime => {
                for _ in 0..self.messages {
                    let sent_at = Instant::now();
                    send(bodies.next_body()).await?.await.map_err(E::into)?;
                    meter.latency(sent_at.elapsed());
                }
            }
            Load::Paced(rate) => {
                let period = (Duration::from_secs(1) / rate).max(MIN_TICK);
                let (start, mut ticker) = (Instant::now(), Ticker::new(self.runtime, period)?);
                let mut pending: VecDeque<(Instant, C)> = VecDeque::with_capacity(window);
                let mut sent = 0;
                while sent < self.messages || !pending.is_empty() {
                    let confirmed = async {
                        let Some((sent_at, confirm)) = pending.front_mut() else {
                            return std::future::pending().await;
                        };
                        confirm.await.map_err(E::into).map(|_| Some(*sent_at))
                    };
                    let ticked = async { Ok(ticker.tick().await.map(|()| None)?) };
                    if let Some(sent_at) = confirmed.or(ticked).await? {
                        meter.latency(sent_at.elapsed());
                        pending.pop_front();
                        continue;
                    }
                    let due = (start.elapsed().as_secs_f64() * f64::from(rate)) as u64;
                    while sent < due.min(self.messages) && pending.len() < window {
                        pending.push_back((Instant::now(), send(bodies.next_body()).await?));
                        sent += 1;
                    }
                }
            }
        }
        Ok(())
    }

    /// Measures [`publish`](Self::publish) with bodies that tickmq can keep without a copy.
    pub async fn publish_shared(
        &self,
        mut send: impl AsyncFnMut(Bytes) -> tickmq_core::Result<Confirm>,
    ) -> Result<Sample> {
        let (mut bodies, mut meter) = (shared_bodies(self.size, self.messages), self.meter());
        let send = async |_: &[u8]| Ok(send(bodies.next().ok_or("no body is left")?).await?);
        self.publish(&mut meter, send).await?;
        Ok(meter.stop())
    }
}
