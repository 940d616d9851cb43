//! Ranges of one object. Every answer must be of the content that was first seen.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use object_store::{GetOptions, ObjectMeta};
use samemodel_base::bytes::remote::{Source, Stream};
use samemodel_base::fault::{Code, Fault, Result};

use super::client::Client;
use super::refusal::changed;

type Body = BoxStream<'static, object_store::Result<Bytes>>;

pub struct Object {
    pub client: Arc<Client>,
    pub name: String,
    pub pinned: ObjectMeta,
}

impl Object {
    /// By ETag where there is one, since reading by version takes a permission that few readers have.
    fn request(&self, range: Range<u64>) -> Result<Body> {
        let ObjectMeta { location, e_tag, version, .. } = &self.pinned;
        let version = version.clone().filter(|_| e_tag.is_none());
        let options = GetOptions { range: Some(range.into()), if_match: e_tag.clone(), version, ..Default::default() };
        let answer = match self.client.ask(&self.name, self.client.access.store.get_opts(location, options)) {
            // It was there when it was opened, so its absence must not pass for a fact about the model.
            Err(fault) if fault.code == Code::NotFound => return Err(changed(&self.name)),
            answer => answer?,
        };
        // Not every store honours a condition.
        if !self.is(&answer.meta) {
            return Err(changed(&self.name));
        }
        Ok(answer.into_stream())
    }

    fn is(&self, found: &ObjectMeta) -> bool {
        let is_as_old = found.last_modified.timestamp() == self.pinned.last_modified.timestamp();
        found.size == self.pinned.size && tag(&self.pinned).map_or(is_as_old, |pinned| Some(pinned) == tag(found))
    }
}

/// A listing and a header may quote it differently.
fn tag(object: &ObjectMeta) -> Option<&str> {
    Some(object.e_tag.as_ref()?.trim_matches('"'))
}

impl Source for Object {
    fn version(&self) -> Option<String> {
        let name = tag(&self.pinned).or(self.pinned.version.as_deref())?;
        Some(format!("{} {name}", self.name))
    }

    fn open(self: Arc<Self>, range: Range<u64>) -> Result<Box<dyn Stream>> {
        let body = self.request(range.clone())?;
        Ok(Box::new(Download { object: self, body, frame: Bytes::new(), asked: range.start, rest: range }))
    }
}

/// One range, over as many answers as it takes.
struct Download {
    object: Arc<Object>,
    body: Body,
    /// The bytes just before `rest`.
    frame: Bytes,
    /// Where `body` began.
    asked: u64,
    rest: Range<u64>,
}

impl Download {
    /// The library retries a broken answer a few times in all. One that got somewhere earns a new request.
    fn advance(&mut self) -> Result<()> {
        let Object { client, name, .. } = &*self.object;
        match client.wait(self.body.next())? {
            Some(Ok(frame)) => {
                self.rest.start += frame.len() as u64;
                self.frame = frame;
            }
            _ if self.rest.start > self.asked => {
                (self.body, self.asked) = (self.object.request(self.rest.clone())?, self.rest.start);
            }
            Some(Err(error)) => {
                // When its own retry finds the object gone, the library reports only the break that came before.
                let change = self.object.request(self.rest.clone()).err().filter(|fault| fault.code == Code::Changed);
                return Err(change.unwrap_or_else(|| client.fail(name, &error)));
            }
            None => {
                return Err(Fault::error(Code::Network, format!("{name} could not be read: its store sent nothing.")));
            }
        }
        Ok(())
    }
}

impl Stream for Download {
    fn read_at(&mut self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            while self.rest.start <= offset {
                self.advance()?;
            }
            let frame = &self.frame;
            let available = &frame[frame.len() - (self.rest.start - offset) as usize..];
            let (filled, rest) = buffer.split_at_mut(available.len().min(buffer.len()));
            filled.copy_from_slice(&available[..filled.len()]);
            (offset, buffer) = (offset + filled.len() as u64, rest);
        }
        Ok(())
    }
}
