//! Turns one memory's addresses and stream handles into the lines of a trace.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::io::Write;

use hashbrown::HashMap;

use super::{CUT, FORMAT, HEADER, REFUSED};
use crate::types::{Address, Memory, Stream};

#[derive(Clone, Copy)]
pub enum Change {
    Allocated {
        address: Address,
        bytes: u64,
        stream: Stream,
    },
    Freed(Address),
    /// The address may lie inside its block.
    Shared(Address, Stream),
    Refused {
        bytes: u64,
    },
}

struct Block {
    id: u64,
    bytes: u64,
}

pub struct Writer {
    /// Whole lines that are not in the file yet.
    pub text: Vec<u8>,
    live: BTreeMap<Address, Block>,
    streams: HashMap<Stream, usize>,
    allocations: u64,
    events_left: usize,
}

impl Writer {
    pub fn new(memory: Memory, most_events: usize) -> Self {
        Self {
            text: format!("{HEADER} {FORMAT} {memory}\nS 0 -\n").into_bytes(),
            live: BTreeMap::new(),
            streams: HashMap::from([(Stream::DEFAULT, 0)]),
            allocations: 0,
            events_left: most_events,
        }
    }

    pub fn is_full(&self) -> bool {
        self.events_left == 0
    }

    pub fn write(&mut self, change: Change) {
        match change {
            Change::Allocated { bytes: 0, .. } => {}
            Change::Allocated { address, bytes, stream } => {
                // An address that comes back was freed behind our back.
                self.write(Change::Freed(address));
                self.live.insert(address, Block { id: self.allocations, bytes });
                self.allocations += 1;
                let stream = self.number(stream);
                self.line(format_args!("a {bytes} {stream} 0"));
            }
            Change::Freed(address) => {
                if let Some(block) = self.live.remove(&address) {
                    let back = self.allocations - block.id;
                    self.line(format_args!("f {back}"));
                }
            }
            Change::Shared(address, stream) => {
                if let Some((start, block)) = self.live.range(..=address).next_back()
                    && address.0 - start.0 < block.bytes
                {
                    let back = self.allocations - block.id;
                    let stream = self.number(stream);
                    self.line(format_args!("r {back} {stream}"));
                }
            }
            Change::Refused { bytes } => self.line(format_args!("{REFUSED} {bytes}")),
        }
    }

    fn number(&mut self, stream: Stream) -> usize {
        let next = self.streams.len();
        *self.streams.entry(stream).or_insert(next)
    }

    fn line(&mut self, line: std::fmt::Arguments) {
        if self.is_full() {
            return;
        }
        self.events_left -= 1;
        let ending = if self.is_full() { format!("{CUT}\n") } else { String::new() };
        write!(self.text, "{line}\n{ending}").expect("a vector takes every write");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(most_events: usize, changes: &[Change]) -> String {
        let mut writer = Writer::new(Memory::Host, most_events);
        changes.iter().for_each(|&change| writer.write(change));
        let text = String::from_utf8(writer.text).unwrap();
        text.strip_prefix("# alloc-trace 1 host\nS 0 -\n").unwrap().replace('\n', "|")
    }

    fn allocated(address: u64, stream: u64) -> Change {
        Change::Allocated { address: Address(address), bytes: 100, stream: Stream(stream) }
    }

    #[test]
    fn blocks_are_counted_back_and_streams_are_numbered_as_they_come() {
        let changes = [
            allocated(1000, 0xbeef),
            allocated(2000, 0),
            Change::Shared(Address(1099), Stream(0xf00d)),
            Change::Freed(Address(1000)),
            Change::Refused { bytes: 7 },
        ];
        assert_eq!(written(9, &changes), "a 100 1 0|a 100 0 0|r 2 2|f 2|# refused 7|");
    }

    #[test]
    fn unknown_addresses_are_left_out_and_a_missed_free_is_made_up() {
        let changes = [
            allocated(1000, 0),
            Change::Freed(Address(5)),
            Change::Shared(Address(1100), Stream(8)),
            allocated(1000, 0),
        ];
        assert_eq!(written(9, &changes), "a 100 0 0|f 1|a 100 0 0|");
    }

    #[test]
    fn a_trace_that_reaches_its_limit_says_so_once() {
        let changes = [1000, 2000, 3000].map(|address| allocated(address, 0));
        assert_eq!(written(2, &changes), "a 100 0 0|a 100 0 0|# cut|");
    }
}
