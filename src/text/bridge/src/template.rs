use crate::{Bytes, Output, guard};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use std::ffi::c_void;

const NAME: &str = "chat template";

type HostFunction = extern "C" fn(name: Bytes, arguments: Bytes, out: Output) -> bool;

extern "C" fn append(context: *mut c_void, bytes: Bytes) {
    let text = unsafe { &mut *context.cast::<String>() };
    text.push_str(&String::from_utf8_lossy(bytes.get()));
}

fn call(host: HostFunction, name: &str, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let failure = |message| Error::new(ErrorKind::InvalidOperation, message);
    let mut positional = arguments.into_values();
    let keywords = positional.pop_if(|last| last.is_kwargs());
    let json = serde_json::to_vec(&(positional, keywords)).map_err(|e| failure(e.to_string()))?;
    let mut text = String::new();
    let out = Output {
        context: (&raw mut text).cast(),
        write: append,
    };
    if host(Bytes::new(name.as_bytes()), Bytes::new(&json), out) {
        Ok(text)
    } else {
        Err(failure(text))
    }
}

#[unsafe(no_mangle)]
extern "C" fn wl_template_new(
    source: Bytes,
    host: HostFunction,
    handle: &mut *mut Environment<'static>,
    out: Output,
) -> bool {
    guard(out, || {
        let mut env = Environment::new();
        let mut syntax = SyntaxConfig::builder();
        env.set_syntax(syntax.trim_blocks(true).lstrip_blocks(true).build()?);
        env.set_auto_escape_callback(|_| AutoEscape::None);
        env.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // Where minijinja's answer is not Jinja's.
        env.add_test("iterable", |v: &Value| !v.is_none() && v.try_iter().is_ok());
        env.add_test("sequence", |v: &Value| {
            use ValueKind::{Map, Seq, String, Undefined};
            matches!(v.kind(), Map | Seq | String | Undefined)
        });
        env.add_filter("tojson", move |args| call(host, "tojson", args));
        for name in ["raise_exception", "strftime_now"] {
            env.add_function(name, move |args| call(host, name, args));
        }
        env.add_template_owned(NAME, source.text()?.to_owned())?;
        *handle = Box::into_raw(Box::new(env));
        Ok("")
    })
}

#[unsafe(no_mangle)]
extern "C" fn wl_template_free(_env: Box<Environment<'static>>) {}

#[unsafe(no_mangle)]
extern "C" fn wl_template_render(env: &Environment<'static>, json: Bytes, out: Output) -> bool {
    guard(out, || {
        let variables: Value = serde_json::from_slice(json.get())?;
        Ok(env.get_template(NAME)?.render(variables)?)
    })
}
