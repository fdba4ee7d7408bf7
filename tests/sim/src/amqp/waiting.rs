//! Channels that wait for a queue whose node is down, and do nothing else meanwhile.

use std::time::Duration;

use tickmq_core::amqp::BrokerError;
use tickmq_core::amqp::wire::{Frame, FrameKind, MethodId};

use super::{At, Cluster, Host, Timer};

/// RabbitMQ tries the queue 2,000 times, 30 ms apart.
const PATIENCE: Duration = Duration::from_mins(1);

#[derive(Debug)]
pub(super) struct Waiting {
    queue: String,
    method: MethodId,
    /// The method that waits, and the frames behind it.
    frames: Vec<(FrameKind, Vec<u8>)>,
}

impl Waiting {
    pub(super) fn hold(&mut self, frame: Frame<'_>) {
        self.frames.push((frame.kind, frame.payload.to_vec()));
    }
}

impl Cluster {
    pub(super) fn start_waiting(
        &mut self,
        host: &mut Host,
        at: At,
        frame: Frame<'_>,
        method: MethodId,
        queue: String,
    ) {
        self.channel(at).waiting.insert(Waiting { queue, method, frames: Vec::new() }).hold(frame);
        let timer = Timer::GiveUp(at.peer, at.channel);
        host.set_timer(self.session(at.peer).node, timer, host.now() + PATIENCE);
    }

    /// A node is back, so every channel that waits tries again.
    pub(super) fn wake_channels(&mut self, host: &mut Host) {
        let channels = self.sessions.iter().flat_map(|(&peer, session)| {
            session.channels.keys().map(move |&channel| At { peer, channel })
        });
        for at in channels.collect::<Vec<_>>() {
            if let Some(waiting) = self.stop_waiting(at) {
                self.take_held(host, at, &waiting.frames);
            }
        }
        self.dispatch(host);
    }

    pub(super) fn give_up(&mut self, host: &mut Host, at: At) {
        let Some(Waiting { queue, method, frames }) = self.stop_waiting(at) else { return };
        let text = format!(
            "NOT_FOUND - failed to perform operation on queue '{queue}' in vhost '/' due to timeout"
        );
        self.close_channel(host, at, BrokerError::NOT_FOUND, &text, method);
        self.take_held(host, at, &frames[1..]);
    }

    fn stop_waiting(&mut self, at: At) -> Option<Waiting> {
        self.sessions.get_mut(&at.peer)?.channels.get_mut(&at.channel)?.waiting.take()
    }

    fn take_held(&mut self, host: &mut Host, at: At, frames: &[(FrameKind, Vec<u8>)]) {
        for (kind, payload) in frames {
            let frame = Frame { kind: *kind, channel: at.channel, payload };
            self.take_frame(host, at.peer, frame).expect("the client keeps to the protocol");
        }
    }
}
