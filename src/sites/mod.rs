//! Stack capture and interning.

use crate::types::SiteId;

/// The site of an allocation that this thread is making now.
#[inline]
pub fn current() -> SiteId {
    SiteId::UNKNOWN
}
