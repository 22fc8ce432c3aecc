//! Finds and redirects symbols in libraries that the process has already loaded.

use std::ffi::{CStr, CString, c_int, c_void};
use std::marker::PhantomData;
use std::mem::transmute_copy;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io};

use super::elf::{self, File};
use super::files::apart;
use super::fork::ForkLock;
use super::hooks::{Permit, Unhooked};

/// Looks `symbol` up in `library` and its dependencies, without loading anything.
///
/// Python loads extensions outside the global scope, so a plain `dlsym` would not find torch's symbols.
pub fn find(library: &CStr, symbol: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: both strings are terminated. The handle is never closed, which keeps the result valid.
    unsafe {
        let handle = NonNull::new(libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        NonNull::new(libc::dlsym(handle.as_ptr(), symbol.as_ptr()))
    }
}

/// Looks `symbol` up in the global scope. As [`find`] does, it waits for the loader: see [`elf`].
pub fn find_global(symbol: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the string is terminated.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()) })
}

/// False if no mapped file has `name` in its path. It asks the kernel, and not the loader.
pub fn may_be_mapped(name: &str) -> bool {
    maps().ok().is_none_or(|maps| maps.contains(name))
}

fn maps() -> io::Result<String> {
    // The process's own list is empty once its first thread has left.
    Ok(String::from_utf8_lossy(&apart(|| fs::read("/proc/thread-self/maps"))?).into_owned())
}

/// The function that a hook stands in for, of pointer type `F`. Assembly may jump through it.
#[repr(transparent)]
pub struct Original<F>(AtomicUsize, PhantomData<F>);

impl<F: Copy> Original<F> {
    #[expect(clippy::new_without_default, reason = "a hook can reach only a static")]
    pub const fn new() -> Self {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        Self(AtomicUsize::new(0), PhantomData)
    }

    /// # Safety
    /// The caller is the hook that this was filled for.
    #[inline]
    pub unsafe fn get(&self) -> F {
        // SAFETY: it was filled with an `F` before the hook could run.
        unsafe { transmute_copy(&self.0.load(Ordering::Acquire)) }
    }

    /// The first target stays, or a second try could loop.
    pub(super) fn fill(&self, target: usize) {
        let _ = self.0.compare_exchange(0, target, Ordering::Release, Ordering::Relaxed);
    }

    /// Puts `hook` in a slot that leads to `target`.
    ///
    /// # Safety
    /// As for [`wrap`].
    unsafe fn displace(&self, permit: &Permit, slot: *mut usize, target: usize, hook: F) -> io::Result<()> {
        self.fill(target);
        // SAFETY: `F` is a pointer, and the caller vouches for the rest.
        unsafe { overwrite(permit, slot, transmute_copy(&hook)) }
    }
}

/// Puts `hook` in a slot of a virtual table or a type object, and what was there in `original`.
///
/// # Safety
/// `slot` is an aligned word of a loaded library, which holds a function of type `F`.
pub unsafe fn wrap<F: Copy>(
    permit: &Permit,
    slot: *mut usize,
    original: &Original<F>,
    hook: F,
) -> Result<(), Unhooked> {
    // SAFETY: as the caller promises.
    Ok(unsafe { original.displace(permit, slot, slot.read(), hook) }?)
}

/// Sends the calls of `symbol` to `hook`, in each library whose file name starts with `library`. Where they
/// went before is put in `original`, so a tool that came first still sees them. It is an error if there are none.
///
/// # Safety
/// `symbol` is a function of type `F`.
pub unsafe fn redirect<F: Copy>(
    permit: &Permit,
    library: &str,
    symbol: &'static CStr,
    original: &Original<F>,
    hook: F,
) -> Result<(), Unhooked> {
    let imports = imports(library, symbol);
    if imports.is_empty() {
        return Err(Unhooked::Missing(symbol));
    }
    // SAFETY: as the caller promises.
    imports.iter().try_for_each(|import| unsafe { import.redirect(permit, original, hook) })
}

/// Atomically replaces a word that may lie in read-only memory.
///
/// # Safety
/// `slot` is an aligned word that stays mapped, and all who read it can use `value`.
pub unsafe fn overwrite(permit: &Permit, slot: *mut usize, value: usize) -> io::Result<()> {
    // SAFETY: as the caller promises.
    unsafe { overwrite_all(permit, &[(slot, value)]) }
}

/// # Safety
/// As for [`overwrite`].
unsafe fn overwrite_all(_: &Permit, words: &[(*mut usize, usize)]) -> io::Result<()> {
    // SAFETY: it has no preconditions.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let page_of = |slot: *mut usize| slot.map_addr(|address| address & !(page_bytes - 1)).cast::<c_void>();
    // Another thread must not take the right to write away again, halfway through.
    static OVERWRITING: ForkLock<()> = ForkLock::new();
    let _turn = OVERWRITING.lock();
    let protections = protections()?;
    for words in words.chunk_by(|one, next| page_of(one.0) == page_of(next.0)) {
        let page = page_of(words[0].0);
        let protect = |protection| {
            // SAFETY: the page is mapped, and never has fewer rights than it had.
            let failed = unsafe { libc::mprotect(page, page_bytes, protection) } != 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        let mapping = protections.iter().find(|(range, _)| range.contains(&page.addr()));
        let before = mapping.ok_or(io::ErrorKind::NotFound)?.1;
        protect(before | libc::PROT_WRITE)?;
        for &(slot, value) in words {
            // SAFETY: the word is aligned and now writable.
            unsafe { AtomicUsize::from_ptr(slot) }.store(value, Ordering::Release);
        }
        // The words are in place, so a page that stays writable is no reason to report failure.
        let _ = protect(before);
    }
    Ok(())
}

pub(super) fn protections() -> io::Result<Vec<(Range<usize>, c_int)>> {
    let parse = |line: &str| {
        let (range, rights) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let granted = rights.bytes().zip([libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC]);
        Some((range, granted.filter(|&(flag, _)| flag != b'-').map(|(_, bit)| bit).sum()))
    };
    Ok(maps()?.lines().filter_map(parse).collect())
}

/// A GOT slot, through which a loaded file calls a function.
pub struct Import {
    slot: *mut usize,
    pub symbol: &'static CStr,
    path: CString,
    /// The addresses of the file.
    pub file: Range<usize>,
}

impl Import {
    pub fn file_name(&self) -> &[u8] {
        elf::file_name(&self.path)
    }

    /// Where the slot leads now. Only for use inside [`exchange_imports`].
    pub(crate) fn target(&self) -> usize {
        // SAFETY: a GOT slot is an aligned word, and its file is held open.
        unsafe { self.slot.read_volatile() }
    }

    /// # Safety
    /// The symbol is a function of type `F`, and the file is still loaded.
    pub unsafe fn redirect<F: Copy>(
        &self,
        permit: &Permit,
        original: &Original<F>,
        hook: F,
    ) -> Result<(), Unhooked> {
        // SAFETY: a GOT slot is an aligned word.
        let mut target = unsafe { self.slot.read() };
        // It may be the stub that binds lazily, which would undo the change. This is what the stub would find.
        if target == 0 || self.file.contains(&target) {
            let found = find_global(self.symbol).or_else(|| find(&self.path, self.symbol));
            target = found.ok_or(Unhooked::Missing(self.symbol))?.as_ptr() as usize;
        }
        // SAFETY: as the caller promises.
        Ok(unsafe { original.displace(permit, self.slot, target, hook) }?)
    }
}

/// The slots for `symbol` in the libraries whose file name starts with `library`.
pub fn imports(library: &str, symbol: &'static CStr) -> Vec<Import> {
    collect(&[symbol], |file| file.is_called(library))
}

fn collect(wanted: &[&'static CStr], is_chosen: impl Fn(&File) -> bool) -> Vec<Import> {
    let mut found = Vec::new();
    elf::each_object(&mut |object| {
        let File { path, addresses } = &object.file;
        for (slot, name) in is_chosen(&object.file).then(|| object.slots()).into_iter().flatten() {
            if let Some(&symbol) = wanted.iter().find(|&&symbol| symbol == name) {
                found.push(Import { slot, symbol, path: path.clone(), file: addresses.clone() });
            }
        }
    });
    found
}

/// Lets `choose` give a new target, or none, to each slot for these symbols in every loaded file.
///
/// `choose` gives only functions that can stand in for a slot's own, and that stay loaded.
pub(crate) fn exchange_imports(
    permit: &Permit,
    symbols: &[&'static CStr],
    choose: impl FnOnce(&[Import]) -> Vec<Option<usize>>,
) -> Result<(), Unhooked> {
    // Opening a file waits until it is wholly loaded, and keeps it from being unloaded meanwhile.
    let opened: Vec<_> = elf::files().into_iter().filter_map(Opened::new).collect();
    let found = collect(symbols, |file| opened.iter().any(|each| each.file.addresses == file.addresses));
    let chosen = found.iter().zip(choose(&found));
    let mut words: Vec<_> = chosen.filter_map(|(import, target)| Some((import.slot, target?))).collect();
    words.sort_unstable();
    // SAFETY: the slots are in files that are held open, and the targets are as `choose` promises.
    Ok(if words.is_empty() { Ok(()) } else { unsafe { overwrite_all(permit, &words) } }?)
}

struct Opened {
    file: File,
    handle: NonNull<c_void>,
}

impl Opened {
    fn new(file: File) -> Option<Self> {
        let path = if file.path.is_empty() { std::ptr::null() } else { file.path.as_ptr() };
        // SAFETY: the string is terminated, and nothing is loaded.
        let handle = NonNull::new(unsafe { libc::dlopen(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD) })?;
        Some(Self { file, handle })
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // SAFETY: the handle is closed once.
        unsafe { libc::dlclose(self.handle.as_ptr()) };
    }
}
