//! A vector whose removed entries are reused, so that records can name each other by small ids.

use std::fmt;
use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

/// Names an entry of a `Slab<T>`. An `Option<Id<T>>` takes four bytes.
pub struct Id<T>(NonZeroU32, PhantomData<fn() -> T>);

impl<T> Id<T> {
    fn at(index: usize) -> Self {
        let number = u32::try_from(index + 1).ok().and_then(NonZeroU32::new);
        Self(number.expect("fewer than 2^32 entries"), PhantomData)
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

// Deriving these would ask the same of `T`.
impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Id<T> {}

impl<T> PartialEq for Id<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Id<T> {}

impl<T> fmt::Debug for Id<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}", self.index())
    }
}

/// A removed value stays in place until it is overwritten, which spares each lookup a test of occupancy.
pub struct Slab<T> {
    entries: Vec<T>,
    vacant: Vec<Id<T>>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Slab<T> {
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Id<T> {
        if let Some(id) = self.vacant.pop() {
            self[id] = value;
            return id;
        }
        self.entries.push(value);
        Id::at(self.entries.len() - 1)
    }

    #[inline]
    pub fn remove(&mut self, id: Id<T>) {
        self.vacant.push(id);
    }

    pub fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    /// The ids in use, collected so that the slab can change meanwhile.
    pub fn ids(&self) -> Vec<Id<T>> {
        let mut used = vec![true; self.entries.len()];
        self.vacant.iter().for_each(|id| used[id.index()] = false);
        (0..used.len()).filter(|&index| used[index]).map(Id::at).collect()
    }
}

impl<T> Index<Id<T>> for Slab<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id<T>) -> &T {
        &self.entries[id.index()]
    }
}

impl<T> IndexMut<Id<T>> for Slab<T> {
    #[inline]
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        &mut self.entries[id.index()]
    }
}
