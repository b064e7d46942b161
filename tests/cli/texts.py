"""Short model-written texts, each with the legacy encodings that its language is saved in."""

# ruff: noqa: RUF001 - Turkish has a dotless i.

CENTRAL_EUROPEAN = "cp1250", "iso8859-2"
TURKISH = "cp1254", "iso8859-9"
BALTIC = "cp1257", "iso8859-13"

TEXTS = {
    "Polish": (
        CENTRAL_EUROPEAN,
        "Wczoraj wieczorem poszliśmy z przyjaciółmi nad rzekę, żeby zobaczyć zachód słońca.\n"
        "Pociąg do Łodzi spóźnił się o pół godziny, więc kupiłem gazetę i gorącą herbatę.\n"
        "Babcia mówi, że najlepsze jabłka rosną w sadzie za starym kościołem.\n"
        "Jeśli jutro będzie padał śnieg, dzieci zostaną w domu i będą czytać książki.\n",
    ),
    "Czech": (
        CENTRAL_EUROPEAN,
        "Včera večer jsme šli s přáteli k řece, abychom se podívali na západ slunce.\n"
        "Vlak do Plzně měl půl hodiny zpoždění, a tak jsem si koupil noviny a horký čaj.\n"
        "Babička říká, že nejlepší jablka rostou v sadu za starým kostelem.\n"
        "Jestli bude zítra sněžit, děti zůstanou doma a budou si číst knížky.\n",
    ),
    "Slovak": (
        CENTRAL_EUROPEAN,
        "Včera večer sme šli s priateľmi k rieke, aby sme sa pozreli na západ slnka.\n"
        "Vlak do Košíc meškal pol hodiny, a tak som si kúpil noviny a horúci čaj.\n"
        "Stará mama hovorí, že najlepšie jablká rastú v sade vedľa nášho kostola.\n"
        "Ak bude zajtra snežiť, deti môžu zostať doma a celý deň si čítať knižky.\n",
    ),
    "Hungarian": (
        CENTRAL_EUROPEAN,
        "Tegnap este a barátainkkal lementünk a folyóhoz, hogy megnézzük a gyönyörű naplementét.\n"
        "A győri vonat fél órát késett, ezért vettem egy újságot és egy forró teát.\n"
        "Nagymamám szerint a legjobb alma a régi templom mögötti kertben nő.\n"
        "Ha holnap hűvös idő lesz, a gyerekek otthon maradnak és könyveket olvasnak.\n",
    ),
    "Croatian": (
        CENTRAL_EUROPEAN,
        "Jučer navečer otišli smo s prijateljima do rijeke gledati zalazak sunca.\n"
        "Vlak za Đakovo kasnio je pola sata, pa sam kupio novine i vrući čaj.\n"
        "Baka kaže da najbolje jabuke rastu u voćnjaku između škole i stare crkve.\n"
        "Ako sutra bude sniježilo, djeca će ostati kod kuće i čitati knjige.\n",
    ),
    "Slovene": (
        CENTRAL_EUROPEAN,
        "Včeraj zvečer smo šli s prijatelji k reki, da bi si ogledali sončni zahod.\n"
        "Vlak v Maribor je zamujal že pol ure, zato sem kupil časopis in vroč čaj.\n"
        "Babica pravi, da najboljša jabolka rastejo v sadovnjaku za staro cerkvijo.\n"
        "Če bo jutri snežilo, bodo otroci ostali v hiši in brali knjige.\n",
    ),
    "Romanian": (
        CENTRAL_EUROPEAN,
        "Aseară am mers cu prietenii la râu, ca să privim împreună apusul soarelui.\n"
        "Trenul spre Braşov a întârziat o jumătate de oră, aşa că am cumpărat un ziar.\n"
        "Bunica spune că cele mai bune mere cresc în livada din faţa bisericii vechi.\n"
        "Dacă mâine dimineaţă va ninge, copiii vor rămâne acasă şi vor citi cărţi.\n",
    ),
    "Turkish": (
        TURKISH,
        "Dün akşam arkadaşlarımızla gün batımını izlemek için ırmağın kıyısına gittik.\n"
        "İzmir treni yarım saat gecikti, ben de bir gazete ile sıcak bir çay aldım.\n"
        "Büyükannem en güzel elmaların eski değirmenin arkasında yetiştiğini söyler.\n"
        "Yarın kar yağarsa çocuklar evde kalıp öğleye kadar kitap okuyacaklar.\n",
    ),
    "Lithuanian": (
        BALTIC,
        "Vakar vakare su draugais nuėjome prie upės pažiūrėti gražaus saulėlydžio.\n"
        "Traukinys į Šiaulius vėlavo pusę valandos, todėl nusipirkau laikraštį ir arbatos.\n"
        "Močiutė sako, kad geriausi obuoliai auga sode už senosios bažnyčios.\n"
        "Jeigu rytoj snigs, vaikai liks namuose ir visą dieną skaitys daug knygų.\n",
    ),
    "Latvian": (
        BALTIC,
        "Vakar vakarā mēs ar draugiem aizgājām pie upes, lai paskatītos saulrietu.\n"
        "Vilciens uz Rīgu kavējās pusstundu, tāpēc es nopirku avīzi un ļoti karstu tēju.\n"
        "Vecmāmiņa saka, ka visgaršīgākie āboli aug dārzā aiz vecās baznīcas.\n"
        "Ja rīt snigs, bērni paliks mājās kopā ar kaķi un lasīs dažādas grāmatas.\n",
    ),
    "Estonian": (
        BALTIC,
        "Eile õhtul läksime sõpradega jõe äärde, et vaadata päikeseloojangut.\n"
        "Pärnu rong hilines pool tundi, seepärast ostsin ajalehe ja tüki šokolaadi.\n"
        "Vanaema ütleb, et kõige paremad õunad kasvavad aias vana garaaži taga.\n"
        "Kui homme öösel sajab lund, jäävad lapsed koju ja loevad raamatuid.\n",
    ),
}
