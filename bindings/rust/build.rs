//! Links an installed SDK, or else builds one from the engine's sources. src/lib.rs has the manual.

use std::error::Error;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SONAME: &str = "libwarploom.so.0";

struct Sdk {
    lib: PathBuf,
    include: PathBuf,
}

impl Sdk {
    fn at(prefix: &Path) -> Self {
        Self {
            lib: prefix.join("lib"),
            include: prefix.join("include"),
        }
    }
}

fn main() {
    if let Err(error) = link() {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}

fn link() -> Result<()> {
    if setting("DOCS_RS").is_some() {
        return Ok(());
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let sdk = match setting("WARPLOOM_SDK") {
        Some(prefix) => Sdk::at(Path::new(&prefix)),
        None => ask_pkg_config().map_or_else(|| build(&out), Ok)?,
    };
    let library = sdk.lib.join(SONAME);
    if !library.is_absolute() || !library.is_file() {
        let library = library.display();
        return Err(format!(
            "cannot find {library}. Set WARPLOOM_SDK to the absolute path of the folder that \
             holds the SDK's lib and include"
        )
        .into());
    }

    // `cargo run` and `cargo test` show the loader only those folders that lie in Cargo's own.
    for name in [SONAME, "libwarploom.so"] {
        fs::remove_file(out.join(name)).ok();
        symlink(&library, out.join(name))?;
    }
    println!("cargo::rustc-link-search=native={}", out.display());
    println!("cargo::rustc-link-lib=dylib=warploom");
    println!("cargo::metadata=lib_dir={}", sdk.lib.display());
    println!(
        "cargo::rustc-env=WARPLOOM_INCLUDE_DIR={}",
        sdk.include.display()
    );
    if !library.starts_with(&out) {
        println!("cargo::rerun-if-changed={}", library.display());
    }
    Ok(())
}

fn setting(name: &str) -> Option<std::ffi::OsString> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty())
}

fn ask_pkg_config() -> Option<Sdk> {
    setting("PKG_CONFIG_PATH");
    setting("PKG_CONFIG_LIBDIR");
    let variable = |name| {
        let output = Command::new("pkg-config")
            .arg(format!("--variable={name}"))
            .arg(concat!("warploom >= ", env!("CARGO_PKG_VERSION")))
            .output()
            .ok()
            .filter(|output| output.status.success())?;
        Some(
            String::from_utf8(output.stdout)
                .ok()?
                .trim_end()
                .replace("\\ ", " ")
                .into(),
        )
    };
    Some(Sdk {
        lib: variable("libdir")?,
        include: variable("includedir")?,
    })
}

fn build(out: &Path) -> Result<Sdk> {
    if env::var("TARGET")? != env::var("HOST")? {
        return Err("to cross-compile, set WARPLOOM_SDK to an SDK for the target".into());
    }
    let package = env::current_dir()?;
    let packaged = package.join("engine");
    let original = if packaged.is_dir() {
        packaged
    } else {
        package.join("../..")
    };
    // Cargo seeks a workspace no higher than a "target/package". Without one, it would take the
    // engine's own crate for a stray member of the dependent's workspace, and refuse it.
    let source = out.join("target/package/engine");
    for name in include_str!("engine-files.txt").lines() {
        let from = original.join(name);
        println!("cargo::rerun-if-changed={}", from.display());
        mirror(&from, &source.join(name))
            .map_err(|error| format!("cannot copy {}: {error}", from.display()))?;
    }

    let mut configure = cmake(&source);
    configure.args(["--preset", "release", "-DWARPLOOM_TESTS=OFF"]);
    configure.arg(format!("-DWARPLOOM_CARGO={}", env::var("CARGO")?));
    setting("WARPLOOM_CACHE"); // CMake reads these two by itself.
    setting("CXX");
    if let Some(root) = setting("WARPLOOM_CUDA_ROOT") {
        configure
            .arg("-DWARPLOOM_CUDA=ON")
            .arg(format!("-DWARPLOOM_CUDA_ROOT={}", root.display()));
    }
    // CMake's cache would keep a setting that has been dropped.
    fs::remove_file(source.join("build/CMakeCache.txt")).ok();
    run(&mut configure)?;

    let prefix = out.join("sdk");
    let jobs = env::var("NUM_JOBS")?;
    run(cmake(&source).args([
        "--build",
        "build",
        "--target",
        "warploom_shared",
        "-j",
        &jobs,
    ]))?;
    run(cmake(&source)
        .args(["--install", "build", "--component", "sdk", "--prefix"])
        .arg(&prefix))?;
    Ok(Sdk::at(&prefix))
}

/// Makes `to` a copy of `from`. Files that are equal keep their times, so they are not recompiled.
fn mirror(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_file() {
        let bytes = fs::read(from)?;
        if fs::read(to).is_ok_and(|old| old == bytes) {
            return Ok(());
        }
        fs::create_dir_all(to.parent().unwrap_or(to))?;
        return fs::write(to, bytes);
    }
    let mut kept = Vec::new();
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let copy = match entry.file_name().to_str() {
            Some("target") => continue,
            // `cargo package` leaves out any folder that has a Cargo.toml.
            Some("Cargo.toml.packed") => to.join("Cargo.toml"),
            _ => to.join(entry.file_name()),
        };
        mirror(&entry.path(), &copy)?;
        kept.push(copy);
    }
    for old in fs::read_dir(to).into_iter().flatten() {
        let old = old?.path();
        if !kept.contains(&old) {
            fs::remove_file(&old).or_else(|_| fs::remove_dir_all(&old))?;
        }
    }
    Ok(())
}

/// CMake runs a Cargo of its own, which may inherit how to reach the registry, but not this build's
/// flags, features, target, linter or job server.
fn cmake(source: &Path) -> Command {
    let mut command = Command::new("cmake");
    command.current_dir(source);
    let inherited = ["CARGO_HOME", "CARGO_HTTP_", "CARGO_NET_", "CARGO_REGISTR"];
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if name.starts_with("CARGO_") && !inherited.iter().any(|start| name.starts_with(start)) {
            command.env_remove(name);
        }
    }
    for name in [
        "DESTDIR",
        "MAKEFLAGS",
        "MFLAGS",
        "RUSTC_WORKSPACE_WRAPPER",
        "RUSTFLAGS",
    ] {
        command.env_remove(name);
    }
    command
}

fn run(command: &mut Command) -> Result<()> {
    let cause = match command.stdout(io::stderr()).status() {
        Ok(status) if status.success() => return Ok(()),
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    let arguments: Vec<_> = command.get_args().collect();
    eprintln!("cmake {arguments:?} failed: {cause}");
    Err(
        "cannot build the engine, which needs CMake, Ninja and the packages that Warploom's \
         docs/building.md lists. To link an installed SDK instead, set WARPLOOM_SDK to its folder"
            .into(),
    )
}
