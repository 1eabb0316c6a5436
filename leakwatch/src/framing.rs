//! Values in a stream of bytes: each is its length as four bytes, then its postcard encoding.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The largest value is a scan of a Python heap, whose 600,000 paths take far less.
const MAX_BYTES: usize = 256 << 20;

pub fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = postcard::to_extend(value, vec![0; 4]).map_err(io::Error::other)?;
    let length = bytes.len() as u32 - 4;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    Ok(bytes)
}

fn length(prefix: [u8; 4]) -> io::Result<usize> {
    let length = u32::from_le_bytes(prefix) as usize;
    if length > MAX_BYTES {
        Err(io::Error::other("a value is too long"))
    } else {
        Ok(length)
    }
}

pub fn read<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut prefix = [0; 4];
    stream.read_exact(&mut prefix)?;
    let mut bytes = Vec::new();
    stream
        .take(length(prefix)? as u64)
        .read_to_end(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

/// Takes the first value off `bytes`, if all of it is there.
pub fn split_off<T: DeserializeOwned>(bytes: &mut &[u8]) -> io::Result<Option<T>> {
    let Some((prefix, rest)) = bytes.split_first_chunk() else {
        return Ok(None);
    };
    let Some((value, rest)) = rest.split_at_checked(length(*prefix)?) else {
        return Ok(None);
    };
    *bytes = rest;
    postcard::from_bytes(value)
        .map(Some)
        .map_err(io::Error::other)
}
