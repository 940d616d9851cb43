//! Ranges of one file over HTTP. No byte is used until the answer has shown where in which file it lies.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use samemodel_base::bytes::remote::{Source, Stream};
use samemodel_base::fault::{Code, Fault, Result};
use ureq::BodyReader;
use url::Url;

use super::refusal;
use super::retry::{Backoff, Setback};
use super::{Client, Reply, WORTH_DRAINING, Wanted, drain};

const MOST_PARKED: usize = 16;
/// How many times over a file may be sent by a server that ignores `Range`, beyond the allowance.
const MOST_PASSES: u64 = 16;
const WASTE_ALLOWANCE: u64 = 1 << 30;

/// Where a file's address last led, which may be signed, and expire. All readers of the file share it.
pub type Resolved = Arc<Mutex<Option<Url>>>;

pub struct HttpFile {
    client: Arc<Client>,
    name: String,
    url: Url,
    resolved: Resolved,
    /// What the Hub's listing gave for a file that may be replaced.
    xet_hash: Option<String>,
    len: u64,
    /// What every answer must repeat, for an address that does not pin its content.
    version: Option<OnceLock<String>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Unfinished answers from a server that ignores `Range`, which a later read may continue.
    parked: Vec<Answer>,
    wasted: u64,
}

struct Answer {
    url: Url,
    body: BodyReader<'static>,
    /// The part of the file that is still to come.
    rest: Range<u64>,
}

/// The part of a file that a reply holds, and the file's length.
fn extent(reply: &Reply) -> Option<(Range<u64>, u64)> {
    if reply.status() == 200 {
        return reply.header("content-length")?.parse().ok().map(|len| (0..len, len));
    }
    let (range, len) = reply.header("content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, len.parse().ok()?))
}

impl HttpFile {
    /// A file on the Hub whose address names one content for ever.
    pub fn pinned(client: Arc<Client>, name: String, url: Url, len: u64, resolved: Resolved) -> Self {
        Self { client, name, url, resolved, xet_hash: None, len, version: None, state: Mutex::default() }
    }

    /// For a file in one of the Hub's buckets, which have no revisions.
    pub fn replaceable(self, xet_hash: String) -> Self {
        Self { xet_hash: Some(xet_hash), version: Some(OnceLock::new()), ..self }
    }

    /// Asks for the length of any other file.
    pub fn probe(client: Arc<Client>, name: String, url: Url) -> Result<Self> {
        let reply = client.get(&url, Some(&(0..1)), &name)?;
        let len = match reply.status() {
            200 | 206 => extent(&reply).map(|(_, len)| len),
            416 => Some(0),
            _ => return Err(refusal(&client, &reply, &name)),
        };
        let resolved = Arc::new(Mutex::new(Some(reply.url.clone())));
        let file =
            Self { version: Some(OnceLock::new()), ..Self::pinned(client, name, url, len.unwrap_or(0), resolved) };
        len.ok_or_else(|| file.unusable("does not say how long the file is"))?;
        file.check_version(&reply)?;
        reply.discard();
        Ok(file)
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn unusable(&self, what: &str) -> Fault {
        let advice = "Download the file and give its path instead.";
        Fault::error(Code::Network, format!("{} could not be read: its server {what}. {advice}", self.name))
    }

    fn check_version(&self, reply: &Reply) -> Result<()> {
        let found = reply.header("etag").or(reply.header("last-modified")).unwrap_or_default();
        if self.version.as_ref().is_some_and(|version| version.get_or_init(|| found.to_owned()) != found) {
            return Err(self.changed());
        }
        Ok(())
    }

    fn changed(&self) -> Fault {
        Fault::error(Code::Changed, format!("{} changed while it was read. Run again.", self.name))
    }

    /// The file was there when it was opened, so its absence must not pass for a fact about the model.
    fn refused(&self, reply: &Reply) -> Fault {
        let fault = refusal(&self.client, reply, &self.name);
        if fault.code == Code::NotFound { Fault { code: Code::Network, ..fault } } else { fault }
    }

    /// Asks for no range, since the Hub may sign its answer for that range alone. Other readers wait meanwhile.
    fn resolve(&self, expired: Option<&Url>) -> Result<Url> {
        let mut resolved = self.resolved.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(url) = resolved.as_ref().filter(|&url| Some(url) != expired) {
            return Ok(url.clone());
        }
        // An address elsewhere may be signed for GET alone.
        if !self.client.settings.is_resolver(&self.url) {
            return Ok(resolved.insert(self.url.clone()).clone());
        }
        let reply = self.client.ask(&self.url, Wanted::Location, &self.name)?;
        if reply.status() >= 400 {
            return Err(self.refused(&reply));
        }
        if self.xet_hash.as_deref().zip(reply.header("x-xet-hash")).is_some_and(|(listed, found)| listed != found) {
            return Err(self.changed());
        }
        Ok(resolved.insert(reply.url).clone())
    }

    fn request(&self, range: &Range<u64>) -> Result<Reply> {
        let is_content = |reply: &Reply| matches!(reply.status(), 200 | 206);
        let url = self.resolve(None)?;
        let reply = self.client.get(&url, Some(range), &self.name)?;
        if is_content(&reply) {
            return Ok(reply);
        }
        let reply = self.client.get(&self.resolve(Some(&url))?, Some(range), &self.name)?;
        if is_content(&reply) { Ok(reply) } else { Err(self.refused(&reply)) }
    }

    /// An answer that holds the start of `range`.
    fn answer(&self, range: &Range<u64>) -> Result<Answer> {
        let answer = self.unpark(range.start).map_or_else(|| self.accept(self.request(range)?, range), Ok)?;
        let mut state = self.state();
        state.wasted = state.wasted.saturating_add(range.start - answer.rest.start);
        if state.wasted > self.len.saturating_mul(MOST_PASSES).saturating_add(WASTE_ALLOWANCE) {
            return Err(self.unusable("ignores range requests, and sends the file over and over"));
        }
        Ok(answer)
    }

    fn accept(&self, reply: Reply, range: &Range<u64>) -> Result<Answer> {
        self.check_version(&reply)?;
        if reply.header("content-encoding").is_some_and(|encoding| encoding != "identity") {
            return Err(self.unusable("compresses what it sends"));
        }
        // A whole file may come in chunks of unstated length; for a pinned one, the listing gave it.
        let is_whole = reply.status() == 200 && self.version.is_none();
        match extent(&reply).or(is_whole.then_some((0..self.len, self.len))) {
            None => Err(self.unusable("does not say which bytes it sends")),
            Some((_, len)) if len != self.len => {
                Err(self.unusable(&format!("sent part of a file of {len} bytes, not of {}", self.len)))
            }
            Some((sent, _)) if !sent.contains(&range.start) => {
                Err(self.unusable(&format!("sent the wrong range, {sent:?} for {range:?}")))
            }
            Some((rest, _)) => Ok(Answer { url: reply.url, body: reply.response.into_body().into_reader(), rest }),
        }
    }

    fn unpark(&self, offset: u64) -> Option<Answer> {
        let parked = &mut self.state().parked;
        let usable = (0..parked.len()).filter(|&index| parked[index].rest.contains(&offset));
        usable.max_by_key(|&index| parked[index].rest.start).map(|index| parked.remove(index))
    }

    fn park(&self, answer: Answer) {
        let parked = &mut self.state().parked;
        if parked.len() == MOST_PARKED {
            parked.remove(0);
        }
        parked.push(answer);
    }
}

impl Source for HttpFile {
    /// A tag says nothing across addresses.
    fn version(&self) -> Option<String> {
        let tag = self.xet_hash.as_ref().or(self.version.as_ref()?.get());
        tag.filter(|tag| !tag.is_empty()).map(|tag| format!("{} {tag}", self.name))
    }

    fn open(self: Arc<Self>, range: Range<u64>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(Download { answer: Some(self.answer(&range)?), end: range.end, file: self }))
    }
}

impl Answer {
    /// Passes over whatever comes before `offset`, and reads at least one byte.
    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let gap = offset - self.rest.start;
        let room = (self.rest.end - offset).min(buffer.len() as u64) as usize;
        if gap > 0 && io::copy(&mut self.body.by_ref().take(gap), &mut io::sink())? < gap {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        match self.body.read(&mut buffer[..room])? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            count => {
                self.rest.start = offset + count as u64;
                Ok(count)
            }
        }
    }
}

/// One range, over as many answers as it takes.
struct Download {
    file: Arc<HttpFile>,
    answer: Option<Answer>,
    end: u64,
}

impl Stream for Download {
    fn read_at(&mut self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let (file, mut backoff) = (&self.file, Backoff::default());
        while !buffer.is_empty() {
            file.client.check_still_wanted()?;
            let current = self.answer.take().filter(|answer| answer.rest.contains(&offset));
            let is_new = current.is_none();
            let mut answer = current.map_or_else(|| file.answer(&(offset..self.end)), Ok)?;
            match answer.read(offset, buffer) {
                Ok(count) => {
                    (offset, buffer) = (offset + count as u64, &mut buffer[count..]);
                    (self.answer, backoff) = (Some(answer), Backoff::default());
                }
                // Only an answer that brought nothing at all counts against the retries.
                Err(error) if is_new => {
                    file.client.recover(&mut backoff, &Setback::of_error(error.into(), &answer.url), &file.name)?;
                }
                Err(_) => {}
            }
        }
        Ok(())
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        match self.answer.take() {
            Some(answer) if answer.rest.end - answer.rest.start <= WORTH_DRAINING => drain(answer.body),
            Some(answer) if answer.rest.end > self.end => self.file.park(answer),
            _ => {}
        }
    }
}
