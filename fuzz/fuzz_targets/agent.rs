//! The stream between `dev` and an agent, in both directions. Any bytes give the same frames however they arrive, and
//! each frame survives being sent again.
#![no_main]

// The files themselves, since their crate keeps them private and would bring the Kubernetes client into every target.
#[allow(dead_code)]
#[path = "../../launch/src/dev/code.rs"]
mod code;
#[allow(dead_code)]
#[path = "../../launch/src/dev/protocol.rs"]
mod protocol;

// What those files take from the rest of their crate.
mod commands {
    pub const REVISION: &str = "";
}
mod rank {
    pub type Millis = u64;
}

use bytes::BytesMut;
use protocol::{Codec, Reply, Request};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::codec::{Decoder, Encoder};

#[derive(Debug, PartialEq)]
struct Received {
    /// The frames, encoded again.
    stream: BytesMut,
    was_refused: bool,
}

fn receive<Message: Serialize + DeserializeOwned>(stream: &[u8], piece_size: usize) -> Received {
    let mut codec = Codec::<Message>::new();
    let mut input = BytesMut::new();
    let mut again = BytesMut::new();
    for piece in stream.chunks(piece_size) {
        input.extend_from_slice(piece);
        loop {
            match codec.decode(&mut input) {
                Ok(Some(frame)) => codec.encode(frame, &mut again).expect("a frame that was read can be written"),
                Ok(None) => break,
                Err(_) => return Received { stream: again, was_refused: true },
            }
        }
    }
    Received { stream: again, was_refused: false }
}

fn check<Message: Serialize + DeserializeOwned>(stream: &[u8]) {
    let whole = receive::<Message>(stream, usize::MAX);
    assert_eq!(receive::<Message>(stream, 3), whole);
    assert_eq!(receive::<Message>(&whole.stream, usize::MAX), Received { was_refused: false, ..whole });
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Also as the body of one frame, since a length that is right by chance is rare.
    let framed = [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
    for stream in [bytes, &framed] {
        check::<Request>(stream);
        check::<Reply>(stream);
    }
    _ = code::ImageState::decode(bytes);
});
