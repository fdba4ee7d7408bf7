//! Logging in with SASL.

use crate::url::Url;
use crate::{Error, Result, Secret, Tls};

/// The user, and the password, that a new broker has.
const GUEST: &str = "guest";

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Login {
    Plain {
        user: String,
        password: Secret,
    },
    /// PLAIN, with a password that has yet to be fetched.
    #[cfg_attr(not(all(feature = "stream", feature = "client")), allow(dead_code))]
    AwaitingSecret {
        user: String,
    },
    External,
}

impl Login {
    pub(crate) fn guest() -> Self {
        Self::Plain { user: GUEST.to_owned(), password: GUEST.into() }
    }

    pub(crate) fn take_from(url: &mut Url) -> Self {
        match (url.user.take(), url.password.take()) {
            (None, None) => Self::guest(),
            (user, password) => Self::Plain {
                user: user.unwrap_or_default(),
                password: password.unwrap_or_else(|| GUEST.into()),
            },
        }
    }

    pub(crate) fn validate(&self, tls: Option<&Tls>) -> Result<()> {
        if *self == Self::External && tls.is_none() {
            return Err(Error::invalid("SASL EXTERNAL needs TLS with a client certificate"));
        }
        self.sasl_data().map(drop)
    }

    pub(crate) fn mechanism(&self) -> &'static str {
        if *self == Self::External { "EXTERNAL" } else { "PLAIN" }
    }

    pub(crate) fn sasl_data(&self) -> Result<Secret> {
        let Self::Plain { user, password } = self else { return Ok(Secret::default()) };
        // NUL separates the parts, so one inside would move the boundary between them.
        if user.contains('\0') || password.expose().contains(&0) {
            return Err(Error::invalid("a user or password may not hold a NUL byte"));
        }
        Ok([&[][..], user.as_bytes(), password.expose()].join(&0).into())
    }

    pub(crate) fn with_password(&self, password: Secret) -> Result<Self> {
        let (Self::Plain { user, .. } | Self::AwaitingSecret { user }) = self else {
            return Err(Error::invalid("SASL EXTERNAL has no secret to update"));
        };
        let login = Self::Plain { user: user.clone(), password };
        login.sasl_data().map(|_| login)
    }
}
