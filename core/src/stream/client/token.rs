//! Fetching tokens from the application when the machine wants one.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::router::StreamHandle;
use crate::driver::Task;
use crate::rabbitmq::Login;
use crate::stream::config::Config;
use crate::{Error, ErrorKind, Result, Secret};

/// A password that expires, such as an OAuth 2 access token.
#[derive(Debug, Clone)]
pub struct Token {
    /// What the broker is given as the password.
    pub secret: Secret,
    /// How long it is valid from now.
    pub lifetime: Duration,
}

type Fetching = Pin<Box<dyn Future<Output = Result<Token>> + Send>>;

#[derive(Clone)]
pub(crate) struct TokenSource(Arc<dyn Fn() -> Fetching + Send + Sync>);

impl Config {
    /// Logs in with tokens from `fetch`, which is called to connect and again after two thirds of
    /// each token's lifetime. A failure is retried with back-off, except the first.
    ///
    /// Its future runs in the client's own task, so it must not block.
    pub fn token_source<F, E>(
        self,
        user: impl Into<String>,
        fetch: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Token, E>> + Send + 'static,
        E: fmt::Display,
    {
        let source = TokenSource(Arc::new(move || {
            let fetching = fetch();
            let failed = |why: E| Error::new(ErrorKind::Authentication, format!("no token: {why}"));
            Box::pin(async move { fetching.await.map_err(failed) })
        }));
        Self {
            login: Login::AwaitingSecret { user: user.into() },
            token_source: Some(source),
            ..self
        }
    }
}

impl TokenSource {
    /// A task that serves tokens for as long as `driver` runs.
    pub(super) fn run_beside(
        self,
        mut driver: Task,
        handle: StreamHandle,
        timeout: Duration,
    ) -> Task {
        let mut serving = Box::pin(self.serve(handle, timeout));
        Box::pin(poll_fn(move |cx| {
            let Poll::Pending = serving.as_mut().poll(cx);
            driver.as_mut().poll(cx)
        }))
    }

    async fn serve(self, handle: StreamHandle, timeout: Duration) -> ! {
        loop {
            poll_fn(|cx| {
                handle.with(|core| {
                    core.router.token_fetcher = Some(cx.waker().clone());
                    if std::mem::take(&mut core.router.is_secret_wanted) {
                        Poll::Ready(())
                    } else {
                        Poll::Pending
                    }
                })
            })
            .await;
            let (mut fetching, mut patience) = (self.0(), handle.sleep(timeout));
            let token = poll_fn(|cx| match fetching.as_mut().poll(cx) {
                Poll::Pending => Pin::new(&mut patience).poll(cx).map(|()| {
                    Err(Error::new(ErrorKind::Timeout, format!("no token in {timeout:?}")))
                }),
                ready => ready,
            })
            .await;
            handle.with_now(|core, now| {
                let machine = &mut core.machine;
                let updated = token.and_then(|token| {
                    machine.update_secret(now, token.secret, Some(token.lifetime))
                });
                if let Err(cause) = updated {
                    machine.secret_failed(now, cause);
                }
            });
        }
    }
}

impl fmt::Debug for TokenSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TokenSource")
    }
}
