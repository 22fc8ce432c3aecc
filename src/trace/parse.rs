//! Reads a trace, plain or gzipped, in bounded time and memory.
#![forbid(unsafe_code)]

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use hashbrown::HashMap;
use serde::Serialize;
use thiserror::Error;

use super::{CUT, FORMAT, HEADER, MAX_EVENTS, REFUSED};
use crate::types::{BLOCK_ALIGNMENT, GIB, Size, Stream};

const MAX_LINE: u64 = 64 << 10;
const MAX_TEXT: u64 = GIB;
/// Comments, sites and blank lines.
const MAX_OTHER_LINES: usize = 2_000_000;
const MAX_LIVE_BLOCKS: usize = 2_000_000;
const MAX_LIVE_BYTES: u64 = 4096 * GIB;
const MAX_STREAMS: usize = 1024;

/// A `slot` is unique among the live blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Allocate {
        slot: u32,
        bytes: u64,
        stream: StreamNumber,
    },
    Free {
        slot: u32,
    },
    Share {
        slot: u32,
        stream: StreamNumber,
    },
    Step,
    /// The job asked for this much and did not get it.
    Refused {
        bytes: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamNumber(u16);

impl From<StreamNumber> for Stream {
    fn from(number: StreamNumber) -> Self {
        // Handles 1 and 2 have meanings of their own.
        Self(u64::from(number.0) << 8)
    }
}

#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct Trace {
    #[serde(skip)]
    pub events: Vec<Event>,
    #[serde(skip)]
    pub slots: usize,
    pub allocations: u64,
    pub streams: usize,
    /// Sizes are rounded, as on a device.
    pub peak_live: u64,
    pub last_refusal: Option<Refusal>,
    /// The file ends in the middle of a line, or of its compressed data.
    pub is_torn: bool,
    /// The recording reached its limit before the job ended.
    pub is_cut: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Refusal {
    #[serde(skip)]
    pub event: usize,
    pub bytes: u64,
    /// What would have been live with the request.
    pub live: u64,
}

#[derive(Debug, Error)]
pub enum ParseError {
    #[error("it cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    #[error("it has no allocations")]
    Empty,
    #[error("it is UTF-16 text; save it as UTF-8")]
    Utf16,
    #[error("it is neither a trace nor a PyTorch memory snapshot: it begins with {0:?}")]
    NotATrace(String),
    #[error("it is in trace format {0}, and this caulk reads format {FORMAT}; upgrade caulk")]
    Newer(u64),
    #[error("line {number}, {text:?}, {fault}")]
    Line { number: usize, text: String, fault: Fault },
    #[error("it is too large: it has more than {0}")]
    TooLarge(String),
}

#[derive(Debug, Error)]
pub enum Fault {
    #[error("is not one of `a SIZE STREAM SITE`, `f BACK`, `r BACK STREAM`, `s` and `S SITE TEXT`")]
    Malformed,
    #[error("names a block that is not live")]
    NotLive,
    #[error("is longer than {MAX_LINE} bytes")]
    TooLong,
}

pub fn read(file: impl Read) -> Result<Trace, ParseError> {
    let mut file = BufReader::new(file);
    if file.fill_buf()?.starts_with(b"\x1f\x8b") {
        read_text(BufReader::new(MultiGzDecoder::new(file)))
    } else {
        read_text(file)
    }
}

fn read_text(text: impl BufRead) -> Result<Trace, ParseError> {
    let mut text = text.take(MAX_TEXT);
    let mut reader = Reader::default();
    let mut line = Vec::new();
    for number in 1.. {
        line.clear();
        match text.by_ref().take(MAX_LINE).read_until(b'\n', &mut line) {
            Ok(_) if text.limit() == 0 => return Err(too_large(format_args!("{} of text", Size(MAX_TEXT)))),
            Ok(0) => break,
            Ok(_) => reader.take_line(number, &line)?,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                reader.trace.is_torn = true;
                break;
            }
            Err(error) => return Err(error.into()),
        }
    }
    reader.trace.streams = reader.streams.len();
    if reader.trace.allocations == 0 { Err(ParseError::Empty) } else { Ok(reader.trace) }
}

fn too_large(what: std::fmt::Arguments) -> ParseError {
    ParseError::TooLarge(what.to_string())
}

#[derive(Default)]
struct Reader {
    trace: Trace,
    /// Slot and rounded size, by the allocation's number.
    live: HashMap<u64, (u32, u64)>,
    live_bytes: u64,
    spare_slots: Vec<u32>,
    streams: HashMap<u64, StreamNumber>,
    has_header: bool,
}

impl Reader {
    fn take_line(&mut self, number: usize, line: &[u8]) -> Result<(), ParseError> {
        if number == 1 && (line.starts_with(b"\xff\xfe") || line.starts_with(b"\xfe\xff")) {
            return Err(ParseError::Utf16);
        }
        let is_whole = line.ends_with(b"\n");
        let words = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
        if let Some([format]) = words.strip_prefix(HEADER.as_bytes()).and_then(leading_numbers) {
            if format > FORMAT {
                return Err(ParseError::Newer(format));
            }
            self.has_header = true;
        }
        let is_too_long = !is_whole && line.len() as u64 == MAX_LINE;
        let Err(fault) = (if is_too_long { Err(Fault::TooLong) } else { self.take_words(words) }) else {
            return self.check_limits(number);
        };
        let text = String::from_utf8_lossy(&words[..words.len().min(40)]).into_owned();
        if !self.has_header && self.trace.events.is_empty() {
            Err(ParseError::NotATrace(text))
        } else if is_whole || is_too_long {
            Err(ParseError::Line { number, text, fault })
        } else {
            self.trace.is_torn = true;
            Ok(())
        }
    }

    fn take_words(&mut self, line: &[u8]) -> Result<(), Fault> {
        let event = match line {
            [b'a', b' ' | b'\t', rest @ ..] => {
                let [bytes, stream, _site] = numbers(rest)?;
                self.allocate(bytes, stream)
            }
            [b'f', b' ' | b'\t', rest @ ..] => {
                let [back] = numbers(rest)?;
                let (slot, size) = self.live.remove(&self.id(back)?).ok_or(Fault::NotLive)?;
                self.live_bytes -= size;
                self.spare_slots.push(slot);
                Event::Free { slot }
            }
            [b'r', b' ' | b'\t', rest @ ..] => {
                let [back, stream] = numbers(rest)?;
                let &(slot, _) = self.live.get(&self.id(back)?).ok_or(Fault::NotLive)?;
                Event::Share { slot, stream: self.number(stream) }
            }
            [b's'] => Event::Step,
            [b'#', ..] => match line.strip_prefix(REFUSED.as_bytes()).map(numbers) {
                Some(Ok([bytes])) => self.refuse(bytes),
                _ => {
                    self.trace.is_cut |= line == CUT.as_bytes();
                    return Ok(());
                }
            },
            [] | [b'S', b' ' | b'\t', ..] => return Ok(()),
            _ => return Err(Fault::Malformed),
        };
        self.trace.events.push(event);
        Ok(())
    }

    fn allocate(&mut self, bytes: u64, stream: u64) -> Event {
        let slot = self.spare_slots.pop().unwrap_or(self.trace.slots as u32);
        self.trace.slots = self.trace.slots.max(slot as usize + 1);
        self.live.insert(self.trace.allocations, (slot, rounded(bytes)));
        self.trace.allocations += 1;
        self.live_bytes += rounded(bytes);
        self.trace.peak_live = self.trace.peak_live.max(self.live_bytes);
        Event::Allocate { slot, bytes, stream: self.number(stream) }
    }

    fn refuse(&mut self, bytes: u64) -> Event {
        let live = self.live_bytes + rounded(bytes);
        // Jobs ask for absurd sizes on purpose, to see the error.
        if live <= MAX_LIVE_BYTES {
            self.trace.last_refusal = Some(Refusal { event: self.trace.events.len(), bytes, live });
        }
        Event::Refused { bytes }
    }

    fn id(&self, back: u64) -> Result<u64, Fault> {
        self.trace.allocations.checked_sub(back).ok_or(Fault::NotLive)
    }

    fn number(&mut self, stream: u64) -> StreamNumber {
        let next = StreamNumber(self.streams.len() as u16);
        *self.streams.entry(stream).or_insert(next)
    }

    fn check_limits(&self, lines: usize) -> Result<(), ParseError> {
        let events = self.trace.events.len();
        if events > MAX_EVENTS {
            Err(too_large(format_args!("{MAX_EVENTS} events")))
        } else if lines - events > MAX_OTHER_LINES {
            Err(too_large(format_args!("{MAX_OTHER_LINES} lines that are not events")))
        } else if self.live.len() > MAX_LIVE_BLOCKS {
            Err(too_large(format_args!("{MAX_LIVE_BLOCKS} blocks live at line {lines}")))
        } else if self.live_bytes > MAX_LIVE_BYTES {
            Err(too_large(format_args!("{} live at line {lines}", Size(MAX_LIVE_BYTES))))
        } else if self.streams.len() > MAX_STREAMS {
            Err(too_large(format_args!("{MAX_STREAMS} streams")))
        } else {
            Ok(())
        }
    }
}

/// Clamped just above the limit, so that sums cannot overflow.
fn rounded(bytes: u64) -> u64 {
    bytes.clamp(1, MAX_LIVE_BYTES + 1).next_multiple_of(BLOCK_ALIGNMENT)
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

fn leading_numbers<const N: usize>(text: &[u8]) -> Option<[u64; N]> {
    let mut words = words(text);
    let mut numbers = [0; N];
    for number in &mut numbers {
        *number = str::from_utf8(words.next()?).ok()?.parse().ok()?;
    }
    Some(numbers)
}

fn numbers<const N: usize>(text: &[u8]) -> Result<[u64; N], Fault> {
    leading_numbers(text).filter(|_| words(text).count() == N).ok_or(Fault::Malformed)
}
