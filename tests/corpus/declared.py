"""Files whose colours, shape or times are not what their stored values suggest.

They are tiny, and have kinds of their own, so that the tests of seeking do not run on them:

    colour   shows `PATCHES`, to `slack` levels; `white` is the range of the last. zimg or LittleCMS made its values
    made     `made_for` lists the frames of `numbered` that went in; frame n belongs at n / 25 s
    sound    holds noise, so that any shift shows
"""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
from make_corpus import Corpus, cards, ffmpeg, to_yuv
from PIL import Image, ImageCms

PATCHES = [(200, 60, 40), (40, 190, 60), (50, 60, 200), (190, 150, 120), (128,) * 3, (32,) * 3, (0,) * 3, (255,) * 3]
CHART = np.array([PATCHES], np.uint8).repeat(32, 0).repeat(16, 1)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
HEVC = "-c:v libx265 -preset ultrafast -x265-params log-level=none:lossless=1:pools=none"
H264, VP9, FFV1 = "-c:v libx264 -qp 0", "-c:v libvpx-vp9 -lossless 1", "-c:v ffv1"
NAMES = {"bt470bg": "gamma28"}  # The command line's name for a curve, where it is not the filter's


def patches(pixels):
    """The middle of each, from `[3,H,W]`."""
    _, height, width = pixels.shape
    return np.asarray(pixels)[:, height // 2, width // 16 :: width // 8].T.astype(int)


def chart_video(path, codec, pix_fmt, curve="bt709", primaries="bt709", matrix="bt709", levels="tv", source="bt709"):
    convert = f"zscale=tin={source}:pin=bt709:min=gbr:rin=pc:t={curve}:p={primaries}:m={matrix}:r={levels}:npl=203"
    tags = f"-color_trc {NAMES.get(curve, curve)} -color_primaries {primaries} -color_range {levels}"
    formats = f"format={pix_fmt.replace('yuva', 'yuv')},format={pix_fmt}"  # zscale would leave alpha unset
    ffmpeg(
        f"-f rawvideo -pix_fmt rgb24 -s 128x32 -i - -vf format=gbrp,{convert}:agamma=0,{formats}",
        f"{tags} -colorspace {matrix.replace('gbr', 'rgb')} {codec}",
        path,
        stdin=CHART.tobytes(),
    )


def write_colour_videos(c: Corpus) -> None:
    hlg, pq = ((curve, "bt2020", "bt2020nc") for curve in ("arib-std-b67", "smpte2084"))
    srgb = {"source": "iec61966-2-1"}
    for name, codec, pix_fmt, tags, more in (
        ("hlg.mov", HEVC, "yuv420p10le", hlg, {}),
        ("pq.mp4", HEVC, "yuv420p10le", pq, {}),
        ("pq_full.webm", VP9, "yuv420p10le", pq, {"levels": "pc"}),
        ("hlg_prores.mov", "-c:v prores_ks -profile:v 4444", "yuva444p10le", hlg, {}),
        ("hlg_8bit.mp4", H264, "yuv420p", hlg, {}),
        ("wide.mp4", HEVC, "yuv420p10le", ("bt2020-10", "bt2020", "bt2020nc"), {}),
        ("display_p3.mkv", FFV1, "yuv444p12le", ("iec61966-2-1", "smpte432"), srgb),
        ("p3_8bit.mp4", H264, "yuv420p", ("bt709", "smpte432"), {}),
        ("linear.mkv", FFV1, "gbrp16le", ("linear", "bt709", "gbr"), srgb),
        ("gamma_28.mkv", FFV1, "yuv444p10le", ("bt470bg",), srgb),
        ("ycgco.mkv", FFV1, "yuv444p10le", ("bt709", "bt709", "ycgco"), {"levels": "pc"}),
        ("ten_bit.mp4", HEVC, "yuv420p10le", (), {}),
        ("ten_bit_full.mkv", FFV1, "yuv422p10le", (), {"levels": "pc"}),
        ("twelve_bit.mkv", FFV1, "yuv420p12le", (), {}),
        ("chroma_411.mkv", FFV1, "yuv411p", (), {}),
    ):
        white = [230, 238] if tags in (hlg, pq) else [254, 255] if "levels" in more else [255, 255]
        slack = 8 if "8bit" in name else 2  # converting magnifies the file's rounding
        path = c.add(name, "colour", f"{pix_fmt} {' '.join(tags)}", slack=slack, white=white)
        chart_video(path, codec, pix_fmt, *tags, **more)
    path = c.add("tags_outside.mkv", "colour", "only the container says HLG", slack=2, white=[230, 238])
    untag = "-bsf:v hevc_metadata=colour_primaries=2:transfer_characteristics=2:matrix_coefficients=2"
    ffmpeg("-i", c.root / "hlg.mov", "-c copy", untag, path)


def profile(gamma, name, primaries=None):
    """An ICC profile with a power curve: for grey, or with these XYZ of red, green and blue."""

    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    curve, d50 = b"curv" + struct.pack(">IIHH", 0, 1, round(gamma * 256), 0), xyz((0.9642, 1, 0.8249))
    tags = {b"desc": b"desc" + struct.pack(">II", 0, 32) + name.encode().ljust(32 + 80, b"\0"), b"wtpt": d50}
    tags |= dict.fromkeys((b"rTRC", b"gTRC", b"bTRC") if primaries else (b"kTRC",), curve)
    tags |= dict(zip((b"rXYZ", b"gXYZ", b"bXYZ"), map(xyz, primaries or ()), strict=False))
    table, body, start = b"", b"", 132 + 12 * len(tags)
    for tag, data in tags.items():
        table, body = table + tag + struct.pack(">II", start + len(body), len(data)), body + data
    head = struct.pack(">II", start + len(body), 0) + b"\2\x10\0\0mntr" + (b"RGB " if primaries else b"GRAY") + b"XYZ "
    head = (head + bytes(12) + b"acsp").ljust(68, b"\0") + d50[8:]
    return head.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


ADOBE = profile(2.2, "Not sRGB", [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)])


def in_adobe_rgb():
    return ImageCms.profileToProfile(Image.fromarray(CHART), SRGB, io.BytesIO(ADOBE))


def with_chunk(png, kind, data, before=b"IDAT"):
    at = png.index(before) - 4
    return png[:at] + struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)) + png[at:]


def with_box(mp4, entry, box):
    """Add a box to the codec parameters of a one-track MP4 whose index comes last."""
    data, moov = bytearray(mp4), mp4.rindex(b"moov")
    at = mp4.index(entry, mp4.index(b"stsd", moov)) - 4
    parents = [mp4.index(kind, moov) - 4 for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")]
    for start in [*parents, at]:
        data[start : start + 4] = (int.from_bytes(mp4[start : start + 4]) + len(box) + 4).to_bytes(4)
    end = at + int.from_bytes(mp4[at : at + 4])
    return bytes(data[:end] + (len(box) + 4).to_bytes(4) + box + data[end:])


def write_colour_pictures(c: Corpus) -> None:
    def add(name, trait, slack=3, white=(254, 255)):
        return c.add(name, "colour", trait, slack=slack, white=white)

    adobe = in_adobe_rgb()
    adobe.save(add("adobe.png", "a profile with sRGB in its name"), icc_profile=ADOBE)
    exif = Image.Exif()
    exif[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
    adobe.save(add("adobe_exif.jpg", "Adobe RGB, told by EXIF alone", 10), exif=exif, quality=100, subsampling=0)
    adobe.save(bare := io.BytesIO(), "PNG")
    points = struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000)
    add("adobe_chrm.png", "gAMA and cHRM").write_bytes(
        with_chunk(with_chunk(bare.getvalue(), b"cHRM", points), b"gAMA", struct.pack(">I", 45471))
    )
    path = add("adobe.mov", "a video with an ICC profile")
    ffmpeg("-i - -c:v libx264rgb -qp 0", path, stdin=bare.getvalue())
    path.write_bytes(with_box(path.read_bytes(), b"avc1", b"colrprof" + ADOBE))

    source = "-f rawvideo -pix_fmt rgb24 -s 128x32 -i - -vf format=gbrp,zscale=tin=iec61966-2-1:pin=bt709:min=gbr"
    path = add("p3_cicp.png", "Display P3, told by cICP")
    ffmpeg(f"{source}:t=iec61966-2-1:p=smpte432,format=gbrp -c:v bmp", path, stdin=CHART.tobytes())
    Image.open(path).copy().save(path)
    path.write_bytes(with_chunk(path.read_bytes(), b"cICP", bytes([12, 13, 0, 1])))
    ffmpeg(f"{source}:t=linear:p=bt709,format=gbrpf32le", add("linear.exr", "linear light"), stdin=CHART.tobytes())
    path, raw = add("pq_cicp.png", "an HDR screenshot, in 16 bits", 3, [230, 238]), c.root / "pq.raw"
    convert = source.replace("iec61966-2-1", "bt709") + ":t=smpte2084:p=bt2020:npl=203,format=gbrp16le"
    ffmpeg(f"{convert} -f rawvideo", raw, stdin=CHART.tobytes())
    ffmpeg("-f rawvideo -pix_fmt gbrp16le -s 128x32 -i", raw, "-pix_fmt rgb48be", path)
    path.write_bytes(with_chunk(path.read_bytes(), b"cICP", bytes([9, 16, 0, 1])))
    path = add("pq.avif", "an HDR still", 3, [230, 238])
    chart_video(path, "-c:v libaom-av1 -crf 0 -cpu-used 8", "yuv444p10le", "smpte2084", "bt2020", "bt2020nc", "pc")


def numbered(path, codec, count=20):
    raw = to_yuv(cards(range(count), 80, 48), "smpte170m", False).tobytes()
    ffmpeg("-f rawvideo -pix_fmt yuv444p -s 80x48 -r 25 -i - -pix_fmt yuv420p -threads 1", codec, path, stdin=raw)


def write_times(c: Corpus) -> None:
    pause = " -vf select='not(between(n,8,12))' -fps_mode passthrough"
    for name, codec, count in (
        ("xvid_1.avi", "libxvid -bf 1", 20),
        ("xvid_2.avi", "libxvid -bf 2", 20),
        ("xvid_2_longer.avi", "libxvid -bf 2", 21),
        ("xvid_2_longest.avi", "libxvid -bf 2", 22),
        ("xvid_2.mkv", "libxvid -bf 2", 20),
        ("xvid_pause.avi", "libxvid -bf 2" + pause, 23),
        ("mpeg4_pause.avi", "mpeg4 -bf 2" + pause, 20),
        ("h264_pause.avi", "libx264 -crf 10 -x264-params b-adapt=0:scenecut=0" + pause, 20),
    ):
        made_for = [n for n in range(count) if "pause" not in name or not 8 <= n <= 12]
        numbered(c.add(name, "made", codec, made_for=made_for), f"-c:v {codec} -q:v 2", count)


def write_sounds(c: Corpus) -> None:
    codecs = {
        "adpcm_ms.wav": "adpcm_ms",
        "adpcm_yamaha.wav": "adpcm_yamaha",
        "g722.wav": "g722 -ar 16000",
        "adpcm.avi": "adpcm_ms",
        "bare.ac3": "ac3",
        "bare.eac3": "eac3",
        "dvd.vob": "ac3",
        "mulaw.au": "pcm_mulaw",
        "wavpack.wv": "wavpack",
        "lossless.tta": "tta",
        "creative.voc": "pcm_s16le",
        "wma.wma": "wmav2",
        "flac.mka": "flac",
        "false_rate.wav": "pcm_s16le",
        "joined.mp3": "libmp3lame -write_xing 0",
        "joined_sound.ts": "mp2",
        "chained.ogg": "libvorbis",
    }
    outputs = [part for name, codec in codecs.items() for part in (f"-c:a {codec}", c.add(name, "sound", codec))]
    ffmpeg("-f lavfi -i anoisesrc=d=8:c=pink:r=44100:seed=1:a=0.5,lowpass=2000", *outputs)
    wav = (path := c.root / "false_rate.wav").read_bytes()
    path.write_bytes(wav[:28] + (60_000).to_bytes(4, "little") + wav[32:])
    for path in (c.root / "joined.mp3", c.root / "joined_sound.ts"):
        path.write_bytes(path.read_bytes() * 2)
    ffmpeg("-f lavfi -i anoisesrc=d=4:c=pink:r=44100:seed=2:a=0.5 -c:a libvorbis", second := c.root / "second.ogg")
    (c.root / "chained.ogg").write_bytes((c.root / "chained.ogg").read_bytes() + second.read_bytes())


def make_declared(root: Path) -> dict:
    """Write the files under `root`, and return what they must show."""
    corpus = Corpus(root)
    for write in (write_colour_videos, write_colour_pictures, write_times, write_sounds):
        write(corpus)
    return corpus.expected
