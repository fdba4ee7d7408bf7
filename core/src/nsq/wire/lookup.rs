//! Asking an nsqlookupd, over as much HTTP as that takes.

use std::borrow::Cow;

use httparse::Status;
use percent_encoding::{CONTROLS, percent_decode_str, utf8_percent_encode};
use serde::Deserialize;
use serde_json::json;

use super::Name;
use crate::buffer::WriteQueue;
use crate::{Endpoint, Error, ErrorKind, Result, Secret};

const MAX_HEADERS: usize = 64;
const TOPIC_NOT_FOUND: &str = "TOPIC_NOT_FOUND";

/// A question to nsqlookupd. The answer to either is a list of nsqd.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Query {
    /// Which nsqd have this topic?
    Topic(Name),
    /// Which nsqd are there?
    Nodes,
}

impl Query {
    /// Appends the request to `host`, with a bearer token if one is given.
    pub fn encode(&self, host: &Endpoint, token: Option<&Secret>, out: &mut WriteQueue) {
        let path = match self {
            Self::Topic(topic) => format!("/lookup?topic={}", topic.as_str().replace('#', "%23")),
            Self::Nodes => "/nodes".to_owned(),
        };
        let host = utf8_percent_encode(&host.to_string(), CONTROLS).to_string();
        let accept = "application/vnd.nsq; version=1.0";
        out.put_slice(format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n").as_bytes());
        out.put_slice(format!("Accept: {accept}\r\nConnection: close\r\n").as_bytes());
        if let Some(token) = token {
            out.put_slice(b"Authorization: Bearer ");
            percent_encoding::percent_encode(token.expose(), CONTROLS)
                .for_each(|piece| out.put_slice(piece.as_bytes()));
            out.put_slice(b"\r\n");
        }
        out.put_slice(b"\r\n");
    }

    /// The request that `bytes` hold, or `None` until it is whole.
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(bytes).map_err(not_lookupd)?.is_partial() {
            return Ok(None);
        }
        match request.path.unwrap_or_default() {
            "/nodes" => Ok(Some(Self::Nodes)),
            path => {
                let topic = path.strip_prefix("/lookup?topic=").ok_or_else(|| not_lookupd(path))?;
                Ok(Some(Self::Topic(Name::new(&percent_decode_str(topic).decode_utf8_lossy())?)))
            }
        }
    }
}

/// Appends nsqlookupd's answer: these nsqd, or with `None` that it does not know the topic.
pub fn encode_answer(nodes: Option<&[Endpoint]>, out: &mut WriteQueue) {
    let describe =
        |node: &Endpoint| json!({ "broadcast_address": node.host(), "tcp_port": node.port() });
    let (status, body) = match nodes {
        Some(nodes) => {
            ("200 OK", json!({ "producers": Vec::from_iter(nodes.iter().map(describe)) }))
        }
        None => ("404 Not Found", json!({ "message": TOPIC_NOT_FOUND })),
    };
    let body = body.to_string();
    let answer = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    out.put_slice(answer.as_bytes());
}

/// The nsqd that the answer in `bytes` lists, or `None` until it is whole.
///
/// An unknown topic is an empty list. `has_ended` says that the peer has closed the connection.
pub fn decode_answer(bytes: &[u8], has_ended: bool) -> Result<Option<Vec<Endpoint>>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    let Status::Complete(head_len) = response.parse(bytes).map_err(not_lookupd)? else {
        return Ok(None);
    };
    let header = |name: &str| {
        let found = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
        found.map(|header| String::from_utf8_lossy(header.value))
    };
    let rest = &bytes[head_len..];
    let body = match (header("transfer-encoding"), header("content-length")) {
        (Some(_), _) => join_chunks(rest)?.map(Cow::Owned),
        (None, Some(len)) => rest.get(..len.parse().map_err(not_lookupd)?).map(Cow::Borrowed),
        (None, None) => has_ended.then_some(Cow::Borrowed(rest)),
    };
    body.map(|body| read_listing(response.code.unwrap_or_default(), &body)).transpose()
}

fn join_chunks(mut rest: &[u8]) -> Result<Option<Vec<u8>>> {
    let mut chunks = Vec::new();
    while let Status::Complete((start, size)) =
        httparse::parse_chunk_size(rest).map_err(not_lookupd)?
    {
        if size == 0 {
            return Ok(Some(chunks.concat()));
        }
        let size = usize::try_from(size).unwrap_or(usize::MAX);
        let Some((chunk, [_, _, after @ ..])) = rest[start..].split_at_checked(size) else { break };
        chunks.push(chunk);
        rest = after;
    }
    Ok(None)
}

fn read_listing(status: u16, body: &[u8]) -> Result<Vec<Endpoint>> {
    #[derive(Deserialize)]
    struct Listing {
        producers: Vec<Node>,
    }
    #[derive(Deserialize)]
    struct Node {
        broadcast_address: String,
        tcp_port: u16,
    }
    #[derive(Deserialize)]
    struct Failure {
        message: String,
    }

    let failure = || serde_json::from_slice::<Failure>(body).ok().map(|failure| failure.message);
    let kind = match status {
        200 => {
            let Listing { producers } = serde_json::from_slice(body).map_err(not_lookupd)?;
            let endpoint = |node: &Node| Endpoint::new(&node.broadcast_address, node.tcp_port);
            return Ok(producers.iter().map(endpoint).collect());
        }
        404 if failure().as_deref() == Some(TOPIC_NOT_FOUND) => return Ok(Vec::new()),
        401 | 403 => ErrorKind::AccessRefused,
        500.. => ErrorKind::Unavailable,
        _ => return Err(not_lookupd(format_args!("HTTP status {status}"))),
    };
    Err(Error::new(kind, format!("nsqlookupd answered with HTTP status {status}")))
}

fn not_lookupd(why: impl std::fmt::Display) -> Error {
    let message = format!("this does not seem to be the HTTP port of an nsqlookupd: {why}");
    Error::new(ErrorKind::Protocol, message)
}
