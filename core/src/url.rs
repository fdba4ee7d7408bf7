//! Broker URLs as people type them.
//!
//! A URL may list several hosts, which general URL parsers refuse. No error repeats any part of
//! the text, since a mistyped URL can have its password anywhere.

use std::net::Ipv6Addr;

use percent_encoding::percent_decode_str;

use crate::{Endpoint, Error, Result, Secret};

/// A scheme that a protocol accepts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Scheme {
    /// The text before `://`, in lower case.
    pub name: &'static str,
    /// The port of a host that names none.
    pub default_port: u16,
    /// Whether the scheme asks for TLS.
    pub tls: bool,
}

/// The decoded parts of `scheme://user:password@host:port,host:port/path?key=value`.
///
/// ```
/// # use tickmq_core::url::{Scheme, Url};
/// let amqp = Scheme { name: "amqp", default_port: 5672, tls: false };
/// let url = Url::parse("amqp://one,two:5673/%2F", &[amqp])?;
/// assert_eq!(url.endpoints[0].port(), 5672);
/// assert_eq!(url.path.as_deref(), Some("/"));
/// # Ok::<(), tickmq_core::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Url {
    /// The scheme that matched.
    pub scheme: Scheme,
    /// The user, unless absent or empty.
    pub user: Option<String>,
    /// The password, if the user part has a colon.
    pub password: Option<Secret>,
    /// One or more brokers.
    pub endpoints: Vec<Endpoint>,
    /// What follows the first slash, unless that is nothing.
    pub path: Option<String>,
    /// The options after `?`, with keys in lower case.
    pub options: Vec<(String, String)>,
}

impl Url {
    /// Parses `text`, which must use one of `schemes`.
    pub fn parse(text: &str, schemes: &[Scheme]) -> Result<Self> {
        let (scheme, rest) = split_scheme(text.trim(), schemes)?;
        if rest.contains("://") {
            return Err(invalid("it holds two URLs; list hosts as scheme://one:port,two:port"));
        }
        let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        if rest.contains(['@', '#']) {
            return Err(invalid(
                "it is ambiguous; inside a password or virtual host write \
                 / as %2F, ? as %3F, # as %23 and @ as %40",
            ));
        }
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = match credentials.split_once(':') {
            Some((user, password)) => (user, Some(decode(password, "password")?.into())),
            None => (credentials, None),
        };
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        Ok(Self {
            scheme,
            user: Some(decode(user, "user")?).filter(|user| !user.is_empty()),
            password,
            endpoints: hosts
                .split(',')
                .map(|host| parse_endpoint(host.trim(), scheme.default_port))
                .collect::<Result<_>>()?,
            path: parse_path(path)?,
            options: query
                .split('&')
                .filter(|option| !option.is_empty())
                .map(parse_option)
                .collect::<Result<_>>()?,
        })
    }

    /// Removes the option `key` and returns its value.
    pub fn take_option(&mut self, key: &str) -> Option<String> {
        let at = self.options.iter().position(|(name, _)| name == key)?;
        Some(self.options.remove(at).1)
    }

    /// Removes the option `key` and parses its value as a whole number.
    pub fn take_number<T: std::str::FromStr>(&mut self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.take_option(key) else { return Ok(None) };
        let not_a_number = |_| invalid(&format!("the option {key} is not a number in its range"));
        value.parse().map(Some).map_err(not_a_number)
    }

    /// Fails if an option is left, so that a misspelt one is not ignored.
    pub fn refuse_other_options(&self, known: &[&str]) -> Result<()> {
        match (self.options.is_empty(), known) {
            (true, _) => Ok(()),
            (false, []) => Err(invalid("this scheme takes no options after ?")),
            (false, _) => Err(invalid(&format!(
                "an option is unknown or repeated; the options are {}",
                known.join(", ")
            ))),
        }
    }
}

fn split_scheme<'a>(text: &'a str, schemes: &[Scheme]) -> Result<(Scheme, &'a str)> {
    let found = text.split_once("://").and_then(|(name, rest)| {
        Some((*schemes.iter().find(|scheme| scheme.name.eq_ignore_ascii_case(name))?, rest))
    });
    found.ok_or_else(|| {
        let names: Vec<_> = schemes.iter().map(|scheme| format!("{}://", scheme.name)).collect();
        invalid(&format!("it must start with {}", names.join(" or ")))
    })
}

fn parse_endpoint(text: &str, default_port: u16) -> Result<Endpoint> {
    let (host, port) = if let Some(bracketed) = text.strip_prefix('[') {
        bracketed
            .split_once(']')
            .filter(|(address, _)| address.parse::<Ipv6Addr>().is_ok())
            .ok_or_else(|| invalid("the brackets do not hold an IPv6 address"))?
    } else {
        let (host, port) = text.split_at(text.find(':').unwrap_or(text.len()));
        if port.matches(':').count() > 1 {
            return Err(invalid("an IPv6 address needs brackets, as in [::1]"));
        }
        if host.is_empty() {
            return Err(invalid("a host is missing"));
        }
        if !host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
            return Err(invalid("a host may hold only ASCII letters, digits, '-', '.' and '_'"));
        }
        (host, port)
    };
    if matches!(port, "" | ":") {
        return Ok(Endpoint::new(host, default_port));
    }
    let port = port.strip_prefix(':').and_then(|digits| digits.parse().ok()).filter(|&p| p != 0);
    let port = port.ok_or_else(|| invalid("a port is not a number from 1 to 65535"))?;
    Ok(Endpoint::new(host, port))
}

fn parse_path(path: &str) -> Result<Option<String>> {
    match path.trim_prefix('/') {
        "" => Ok(None),
        "/" => Ok(Some("/".to_owned())),
        path => match path.trim_suffix('/') {
            path if path.contains('/') => {
                Err(invalid("its path is ambiguous; write a / inside a name as %2F"))
            }
            path => decode(path, "path").map(Some),
        },
    }
}

fn parse_option(option: &str) -> Result<(String, String)> {
    let (key, value) = option.split_once('=').unwrap_or((option, ""));
    Ok((key.to_ascii_lowercase(), decode(value, "option")?))
}

fn decode(text: &str, part: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    let not_text = |_| invalid(&format!("the {part} is not UTF-8 once decoded; write % as %25"));
    decoded.map(String::from).map_err(not_text)
}

pub(crate) fn invalid(why: &str) -> Error {
    Error::invalid(format!("invalid URL: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Url> {
        Url::parse(text, &[Scheme { name: "amqp", default_port: 5672, tls: false }])
    }

    #[test]
    fn urls_as_people_type_them_mean_the_same() {
        let clean = parse("amqp://app:p%40ss@broker:5672").unwrap();
        assert_eq!(clean.password, Some("p@ss".into()));
        for typed in [
            "AMQP://app:p%40ss@Broker:5672",
            "  amqp://app:p%40ss@broker:5672\r\n",
            "amqp://app:p%40ss@broker/",
            "amqp://app:p@ss@broker:",
        ] {
            assert_eq!(parse(typed).unwrap(), clean, "{typed:?}");
        }
    }

    #[test]
    fn several_hosts_and_a_virtual_host_are_read() {
        let url = parse("amqp://one, [::1]:7,10.0.0.3:9/my%20host/").unwrap();
        assert_eq!(format!("{:?}", url.endpoints), "[one:5672, [::1]:7, 10.0.0.3:9]");
        assert_eq!(url.path.as_deref(), Some("my host"));
        assert_eq!(parse("amqp://one//").unwrap().path.as_deref(), Some("/"));
    }

    #[test]
    fn an_ambiguous_url_names_the_cause_and_hides_the_password() {
        for (typed, cause) in [
            ("app:hunter2@broker", "must start with amqp://"),
            ("amqp://app:hunter2/x@broker", "%2F"),
            ("amqp://app:hunter2#x@broker", "%23"),
            ("amqp://app:hunter2", "port"),
            ("amqp://app:hunter2@", "host is missing"),
            ("amqp://app:hunter2@::1", "brackets"),
            ("amqp://app:hunter2@broker:70000", "port"),
            ("amqp://app:hunter2%ff@broker", "%25"),
            ("amqp://app:hunter2@broker/a/b", "path"),
            ("amqp://app:hunter2@one,amqp://two", "two URLs"),
        ] {
            let message = parse(typed).unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{typed}: {message}");
        }
    }
}
