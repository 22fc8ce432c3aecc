//! The pool, with no GPU: its safety against a shadow model, and its economy against a book-keeping one.

mod economy;
mod safety;
mod shadow;
