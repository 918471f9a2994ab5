//! Sends code to the cluster.

use std::path::PathBuf;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::AsyncReadExt;

use super::SlurmBackend;
use crate::backends::slurm::protocol::{ContentRequest, Raw, Request};
use crate::backends::slurm::root::Root;
use crate::bundle::{Bundle, BundleStore, Parts, StoredCode};
use crate::error::Error;
use crate::exec::ByteReader;

const PIECE_BYTES: u64 = 1 << 20;
const PIECES_AT_ONCE: usize = 4;

#[async_trait]
impl BundleStore for SlurmBackend {
    async fn missing_parts(&self, id: &str, bundle: &Bundle, setup: &[String]) -> Result<Parts, Error> {
        let request = ContentRequest::Missing { id: id.to_owned(), bundle: bundle.clone(), setup: setup.to_vec() };
        self.connection.call(Request::Content(request)).await
    }

    async fn send_layer(&self, digest: &str, mut reader: ByteReader) -> Result<(), Error> {
        let upload = fastrand::u64(..);
        let mut offset = 0;
        let mut under_way = FuturesUnordered::new();
        loop {
            let mut bytes = Vec::new();
            let read = (&mut reader).take(PIECE_BYTES).read_to_end(&mut bytes).await;
            let length =
                read.map_err(|error| Error::new(format!("cannot read a layer: {error}"), "run the command again"))?;
            let is_last = (length as u64) < PIECE_BYTES;
            while under_way.len() >= if is_last { 1 } else { PIECES_AT_ONCE } {
                under_way.next().await.transpose()?;
            }
            let piece =
                ContentRequest::WriteLayer { digest: digest.to_owned(), upload, offset, bytes: Raw(bytes), is_last };
            let sent = self.connection.call::<()>(Request::Content(piece));
            if is_last {
                return sent.await;
            }
            under_way.push(sent);
            offset += PIECE_BYTES;
        }
    }

    async fn finish(&self, id: &str, bundle: &Bundle, setup: &[String]) -> Result<(), Error> {
        let request = ContentRequest::Finish { id: id.to_owned(), bundle: bundle.clone(), setup: setup.to_vec() };
        self.connection.call(Request::Content(request)).await
    }

    async fn stored_code(&self, id: &str) -> Result<Option<StoredCode>, Error> {
        let bundle: Option<Bundle> =
            self.connection.call(Request::Content(ContentRequest::Load { id: id.to_owned() })).await?;
        let relative = Root::new(PathBuf::new());
        Ok(bundle.map(|bundle| StoredCode {
            storage: self.open_storage(self.root.path().to_owned()),
            own_layers: bundle.own_layers.iter().map(|digest| relative.layers().join(digest)).collect(),
            shared_files: relative.packages_of(&bundle).map(|folder| folder.join("upper")),
        }))
    }
}
