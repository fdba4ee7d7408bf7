//! Asking an nsqlookupd, over as much HTTP as that takes.

use bytes::{Buf, BytesMut};
use httparse::Status;
use percent_encoding::{CONTROLS, percent_decode_str, utf8_percent_encode};
use serde::Deserialize;
use serde_json::json;

use super::Name;
use crate::buffer::WriteQueue;
use crate::{Endpoint, Error, ErrorKind, Result, Secret};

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
        let mut headers = vec![httparse::EMPTY_HEADER; bytes.split(|&byte| byte == b'\n').count()];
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

/// Reads nsqlookupd's answer as it arrives, and looks at each byte once.
///
/// ```
/// # use tickmq_core::{bytes::BytesMut, nsq::wire::lookup::AnswerReader};
/// let mut reader = AnswerReader::new(1 << 20);
/// let mut read = BytesMut::from("HTTP/1.1 200 OK\r\nContent-Length: 16\r\n\r\n");
/// assert_eq!(reader.read(&mut read)?, None);
/// read.extend_from_slice(br#"{"producers":[]}"#);
/// assert_eq!(reader.read(&mut read)?, Some(Vec::new()));
/// # Ok::<(), tickmq_core::Error>(())
/// ```
#[derive(Debug)]
pub struct AnswerReader {
    max_frame_bytes: usize,
    taken: usize,
    /// How much of the unfinished line is known to hold no line break.
    searched: usize,
    stage: Stage,
    status: u16,
    body: Vec<u8>,
}

#[derive(Debug, Clone, Copy)]
enum Stage {
    Status,
    Headers { length: Option<usize>, is_chunked: bool },
    Body { left: usize },
    BodyUntilClose,
    ChunkSize,
    Chunk { left: usize },
    ChunkEnd,
    Done,
}

impl AnswerReader {
    /// A reader that refuses an answer above `max_frame_bytes`, headers included.
    pub fn new(max_frame_bytes: usize) -> Self {
        let (stage, body) = (Stage::Status, Vec::new());
        Self { max_frame_bytes, taken: 0, searched: 0, stage, status: 0, body }
    }

    /// Takes what it can off `bytes`, and gives the nsqd that are listed once the answer is whole.
    ///
    /// An unknown topic is an empty list.
    pub fn read(&mut self, bytes: &mut BytesMut) -> Result<Option<Vec<Endpoint>>> {
        self.check_size(bytes.len())?;
        while let Some(stage) = self.step(bytes)? {
            self.stage = stage;
        }
        matches!(self.stage, Stage::Done).then(|| read_listing(self.status, &self.body)).transpose()
    }

    /// The answer, if it gave no length and so is whole now that its connection has ended.
    pub fn end(&self) -> Result<Option<Vec<Endpoint>>> {
        let is_whole = matches!(self.stage, Stage::BodyUntilClose);
        is_whole.then(|| read_listing(self.status, &self.body)).transpose()
    }

    /// The next stage, or `None` if `bytes` do not lead to one.
    fn step(&mut self, bytes: &mut BytesMut) -> Result<Option<Stage>> {
        Ok(match self.stage {
            Stage::Status => self.read_status(bytes)?,
            Stage::Headers { length, is_chunked } => {
                let Some(line) = self.take_line(bytes) else { return Ok(None) };
                let line = String::from_utf8_lossy(&line).trim_end().to_ascii_lowercase();
                Some(match (line.split_once(':'), length) {
                    (Some(("content-length", value)), _) => {
                        let length = value.trim().parse().map_err(not_lookupd)?;
                        Stage::Headers { length: Some(self.check_size(length)?), is_chunked }
                    }
                    (Some(("transfer-encoding", _)), _) => {
                        Stage::Headers { length, is_chunked: true }
                    }
                    _ if !line.is_empty() => self.stage,
                    _ if is_chunked => Stage::ChunkSize,
                    (_, Some(left)) => Stage::Body { left },
                    (_, None) => Stage::BodyUntilClose,
                })
            }
            Stage::Body { left: 0 } => Some(Stage::Done),
            Stage::Body { left } => {
                self.take_body(bytes, left).map(|len| Stage::Body { left: left - len })
            }
            Stage::BodyUntilClose => self.take_body(bytes, usize::MAX).map(|_| self.stage),
            Stage::ChunkSize => {
                let Some(line) = self.take_line(bytes) else { return Ok(None) };
                Some(match httparse::parse_chunk_size(&line).map_err(not_lookupd)? {
                    Status::Complete((_, 0)) => Stage::Done,
                    Status::Complete((_, size)) => {
                        let size = size.try_into().unwrap_or(usize::MAX);
                        Stage::Chunk { left: self.check_size(size)? }
                    }
                    Status::Partial => return Err(not_lookupd("a chunk has no size")),
                })
            }
            Stage::Chunk { left: 0 } => Some(Stage::ChunkEnd),
            Stage::Chunk { left } => {
                self.take_body(bytes, left).map(|len| Stage::Chunk { left: left - len })
            }
            Stage::ChunkEnd => self.take_line(bytes).map(|_| Stage::ChunkSize),
            Stage::Done => None,
        })
    }

    /// Judges the very first bytes, since another protocol's may never end in a line break.
    fn read_status(&mut self, bytes: &[u8]) -> Result<Option<Stage>> {
        const THROUGH_CODE: usize = "HTTP/1.1 200".len();
        let mut response = httparse::Response::new(&mut []);
        response.parse(&bytes[..bytes.len().min(THROUGH_CODE)]).map_err(not_lookupd)?;
        if bytes.len() < THROUGH_CODE {
            return Ok(None);
        }
        self.status = response.code.ok_or_else(|| not_lookupd("it has no HTTP status"))?;
        // The status line is left to be passed over like a header of no interest.
        Ok(Some(Stage::Headers { length: None, is_chunked: false }))
    }

    fn take_line(&mut self, bytes: &mut BytesMut) -> Option<BytesMut> {
        let Some(at) = bytes[self.searched..].iter().position(|&byte| byte == b'\n') else {
            self.searched = bytes.len();
            return None;
        };
        let len = std::mem::take(&mut self.searched) + at + 1;
        self.taken += len;
        Some(bytes.split_to(len))
    }

    /// Moves up to `most` bytes to the body, and counts them if there were any.
    fn take_body(&mut self, bytes: &mut BytesMut, most: usize) -> Option<usize> {
        let len = most.min(bytes.len());
        self.body.extend_from_slice(&bytes[..len]);
        self.taken += len;
        bytes.advance(len);
        (len > 0).then_some(len)
    }

    /// Gives `more` back, if the answer may grow by that much.
    fn check_size(&self, more: usize) -> Result<usize> {
        let (size, max) = (self.taken.saturating_add(more), self.max_frame_bytes);
        if size > max {
            return Err(
                Error::too_large(size, "max_frame_bytes", max).context("nsqlookupd's answer")
            );
        }
        Ok(more)
    }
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
