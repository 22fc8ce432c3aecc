//! Reads the tables of the files that are loaded.
//!
//! Once the job runs, never list them with the GIL, nor call `dlsym` or `dlopen`. Each takes a lock of the loader's,
//! whose holder may be waiting for the GIL: a library's constructor, or threadpoolctl's callback.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::Duration;
use std::{process, slice};

use libc::{Elf64_Rela, Elf64_Sym, dl_phdr_info};

use super::hooks;
use super::threads::{self, ThreadId};

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_VERSYM: usize = 0x6fff_fff0;
const GLOB_DAT: u32 = 6;
const JUMP_SLOT: u32 = 7;
/// Marks each version of a symbol but the default.
const HIDDEN: u16 = 0x8000;
/// `STT_OBJECT` and `STT_FUNC`. The value of any other kind is not its address.
const PLAIN_KINDS: [u8; 2] = [1, 2];

/// The program, whose path is empty, or a library.
#[derive(Clone)]
pub struct File {
    pub path: CString,
    pub addresses: Range<usize>,
}

impl File {
    pub fn is_called(&self, prefix: &str) -> bool {
        file_name(&self.path).starts_with(prefix.as_bytes())
    }
}

pub fn file_name(path: &CStr) -> &[u8] {
    path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

pub fn files() -> Vec<File> {
    let mut found = Vec::new();
    each_object(&mut |object| found.push(object.file.clone()));
    found
}

/// Whether listing ever returns. In a child that was forked while another thread listed, the lock is held for good.
///
/// The first call in each process tries it, on a thread that can be left behind.
pub fn can_be_listed() -> bool {
    const PATIENCE: Duration = Duration::from_secs(1);
    static TRIED_IN: AtomicU32 = AtomicU32::new(0);
    static LISTED_IN: AtomicU32 = AtomicU32::new(0);
    let pid = process::id();
    if TRIED_IN.swap(pid, SeqCst) != pid {
        let (tell, told) = mpsc::channel();
        let list = move || {
            each_object(&mut |_| ());
            LISTED_IN.store(pid, SeqCst);
            let _ = tell.send(ThreadId::current());
        };
        if hooks::FILE_THREAD.apply(|permit| threads::spawn(permit, c"caulk-file", list)).is_err() {
            TRIED_IN.store(0, SeqCst);
        }
        told.recv_timeout(PATIENCE).into_iter().for_each(ThreadId::wait_until_gone);
    }
    LISTED_IN.load(SeqCst) == pid
}

/// Files that are never unloaded, in which a symbol can be looked up with no lock.
#[derive(Default)]
pub struct Lasting(Vec<Object<'static>>);

impl Lasting {
    /// # Safety
    /// The chosen files are never unloaded.
    pub unsafe fn of(is_chosen: impl Fn(&File) -> bool) -> Self {
        let mut found = Vec::new();
        each_object(&mut |Object { file, base, dynamic }| {
            if is_chosen(file) {
                // SAFETY: as the caller promises.
                let dynamic = unsafe { slice::from_raw_parts(dynamic.as_ptr(), dynamic.len()) };
                found.push(Object { file: file.clone(), base: *base, dynamic });
            }
        });
        Self(found)
    }

    /// The address and size of the symbol in the first file that defines it.
    pub fn definition(&self, symbol: &CStr) -> Option<(NonNull<c_void>, usize)> {
        self.0.iter().find_map(|object| object.definition(symbol))
    }
}

/// A file that stays mapped for `'a`.
pub struct Object<'a> {
    pub file: File,
    base: usize,
    /// Tags and their values.
    dynamic: &'a [[usize; 2]],
}

impl<'a> Object<'a> {
    /// Each GOT slot, with the name of its symbol.
    pub fn slots(&self) -> impl Iterator<Item = (*mut usize, &'a CStr)> {
        let table = |(place, size)| {
            let (place, count) = (self.address(place)?, self.value(size)? / size_of::<Elf64_Rela>());
            // SAFETY: the two tags give a mapped table's place and size.
            Some(unsafe { slice::from_raw_parts(place as *const Elf64_Rela, count) })
        };
        let tables = self.symbols();
        let relocations =
            [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)].into_iter().filter_map(table).flatten();
        relocations.filter(|entry| matches!(entry.r_info as u32, GLOB_DAT | JUMP_SLOT)).filter_map(
            move |entry| {
                // SAFETY: a relocation's upper half indexes the symbol table.
                let (_, name) = unsafe { tables?.get((entry.r_info >> 32) as usize) };
                Some((self.base.wrapping_add(entry.r_offset as usize) as *mut usize, name))
            },
        )
    }

    fn definition(&self, symbol: &CStr) -> Option<(NonNull<c_void>, usize)> {
        let hash = symbol
            .to_bytes()
            .iter()
            .fold(5381_u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        let (header, symbols) = (self.address(DT_GNU_HASH)? as *const [u32; 4], self.symbols()?);
        let versions = self.address(DT_VERSYM).map(|versions| versions as *const u16);
        // SAFETY: the header is followed by a filter, the buckets, and a word for each symbol from `first` on, whose
        // lowest bit ends a chain. Each symbol has a version, if any has.
        unsafe {
            let [bucket_count, first, filter_words, _] = header.read();
            let buckets = header.add(1).cast::<u64>().add(filter_words as usize).cast::<u32>();
            let start = buckets.add(hash.checked_rem(bucket_count)? as usize).read();
            let chain = buckets
                .add(bucket_count as usize + start.checked_sub(first).filter(|_| start != 0)? as usize);
            for (step, index) in (start as usize..).enumerate() {
                let (entry, name) = symbols.get(index);
                let is_default = versions.is_none_or(|versions| versions.add(index).read() & HIDDEN == 0);
                if name == symbol
                    && is_default
                    && entry.st_shndx != 0
                    && PLAIN_KINDS.contains(&(entry.st_info & 0xf))
                {
                    let address = self.base.wrapping_add(entry.st_value as usize);
                    return Some((NonNull::new(address as *mut c_void)?, entry.st_size as usize));
                }
                if chain.add(step).read() & 1 == 1 {
                    break;
                }
            }
        }
        None
    }

    fn symbols(&self) -> Option<Symbols> {
        Some(Symbols { entries: self.address(DT_SYMTAB)? as *const _, names: self.address(DT_STRTAB)? })
    }

    fn value(&self, tag: usize) -> Option<usize> {
        self.dynamic
            .iter()
            .take_while(|entry| entry[0] != 0)
            .find(|entry| entry[0] == tag)
            .map(|entry| entry[1])
    }

    /// glibc makes these absolute only where it can write, so not in the vDSO. musl never does.
    fn address(&self, tag: usize) -> Option<usize> {
        let value = self.value(tag)?;
        Some(if self.file.addresses.contains(&value) { value } else { self.base.wrapping_add(value) })
    }
}

#[derive(Clone, Copy)]
struct Symbols {
    entries: *const Elf64_Sym,
    names: usize,
}

impl Symbols {
    /// # Safety
    /// The table has this index, and its file stays mapped for `'a`.
    unsafe fn get<'a>(self, index: usize) -> (&'a Elf64_Sym, &'a CStr) {
        // SAFETY: as the caller promises, and each entry indexes the names.
        unsafe {
            let entry = &*self.entries.add(index);
            (entry, CStr::from_ptr((self.names + entry.st_name as usize) as *const _))
        }
    }
}

/// In the order in which they were loaded. None is unmapped meanwhile.
pub fn each_object(mut visit: &mut dyn FnMut(&Object<'_>)) {
    unsafe extern "C" fn call(object: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description of a loaded object, whose program headers it keeps
        // mapped, and our own closure.
        let (base, headers, path, visit) = unsafe {
            let headers = slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            let visit = &mut *visit.cast::<&mut dyn FnMut(&Object<'_>)>();
            ((*object).dlpi_addr as usize, headers, CStr::from_ptr((*object).dlpi_name), visit)
        };
        let loaded = |offset: u64| base.wrapping_add(offset as usize);
        let dynamic =
            headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC).map_or(&[][..], |header| {
                // SAFETY: the dynamic segment is a mapped array of tag and value pairs.
                unsafe {
                    slice::from_raw_parts(loaded(header.p_vaddr) as *const _, header.p_memsz as usize / 16)
                }
            });
        // The format has them in order of address.
        let mut segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        if let Some(first) = segments.next() {
            let last = segments.next_back().unwrap_or(first);
            let addresses = loaded(first.p_vaddr)..loaded(last.p_vaddr + last.p_memsz);
            visit(&Object { file: File { path: path.into(), addresses }, base, dynamic });
        }
        0
    }

    // SAFETY: the closure outlives the call, and `call` expects its type.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::linker::find;

    fn address(library: &str, symbol: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the tests ask only about libraries that the program was linked with.
        Some(unsafe { Lasting::of(|file| file.is_called(library)) }.definition(symbol)?.0)
    }

    #[test]
    fn it_finds_what_the_loader_finds() {
        // `realpath` has an older version too.
        for symbol in [c"sigaction", c"kill", c"fclose", c"realpath", c"_IO_2_1_stderr_"] {
            assert_eq!(address("libc.so", symbol), Some(find(c"libc.so.6", symbol).unwrap()));
        }
    }

    #[test]
    fn it_finds_nothing_that_is_absent_elsewhere_or_chosen_at_run_time() {
        assert_eq!(address("libc.so", c"caulk_has_no_such_symbol"), None);
        assert_eq!(address("libgcc_s", c"kill"), None);
        assert_eq!(address("libc.so", c"strlen"), None);
    }
}
